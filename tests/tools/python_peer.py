"""The Python package beside ONNX Runtime and PyTorch."""

import unittest

import ml_dtypes
import numpy as np
import onnxruntime
import plait
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

X = np.float32([[1, -2], [3, 4], [-5, 6]])


def model():
    """y = relu(x) * gain, where gain has a default, and the index of each row's largest."""
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"]),
        helper.make_node("Mul", ["positive", "gain"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
    ]
    inputs = [("x", TensorProto.FLOAT, ["rows", 2]), ("gain", TensorProto.FLOAT, [2])]
    outputs = [("y", TensorProto.FLOAT, ["rows", 2]), ("best", TensorProto.INT64, ["rows"])]
    inputs, outputs = ([helper.make_tensor_value_info(*x) for x in xs] for xs in (inputs, outputs))
    gain = numpy_helper.from_array(np.float32([2, 0.5]), "gain")
    graph = helper.make_graph(nodes, "test", inputs, outputs, [gain])
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class InPlaceOfOnnxRuntime(unittest.TestCase):
    @staticmethod
    def program(ort):
        ort.set_default_logger_severity(3)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 2
        options.log_severity_level = 3
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(model(), options, providers=["CPUExecutionProvider"])
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        described = [[(arg.name, arg.type, arg.shape) for arg in args] for args in lists]
        results = [
            *session.run(None, {"x": X}),
            *session.run([], {"x": X.tolist()}),
            *session.run(["best", "y"], {"x": X.T.copy().T}, ort.RunOptions()),
            *session.run(output_names=("y",), input_feed={"x": X, "gain": np.float32([10, 100])}),
            *session.run(["y"], {"x": X}),
        ]
        return (described, session.get_providers(), ort.get_device()), results

    def test_a_program_gives_the_same_with_either_import(self):
        (facts, results), (their_facts, theirs) = self.program(plait), self.program(onnxruntime)
        self.assertEqual(facts, their_facts)
        for got, want in zip(results, theirs, strict=True):
            assert_array_equal(got, want, strict=True)

    def test_a_free_dimension_can_be_fixed(self):
        options = plait.SessionOptions()
        options.add_free_dimension_override_by_name("rows", 3)
        session = plait.InferenceSession(model(), options)
        assert_array_equal(session.run(["best"], {"x": X}), [[0, 0, 1]])
        self.assertRaisesRegex(ValueError, "rows", session.run, None, {"x": X[:2]})

    def test_terminate_cancels_runs_until_it_is_cleared(self):
        session, options = plait.InferenceSession(model(), mesh={"dp": 2}), plait.RunOptions()
        options.terminate = True
        self.assertRaises(plait.Cancelled, session.run, None, {"x": X}, options)
        options.terminate = False
        assert_array_equal(session.run(["best"], {"x": X}, options), [[0, 0, 1]])

    def test_a_provider_that_is_not_there_gives_way_to_the_next(self):
        providers = [("TensorrtExecutionProvider", {}), "CPUExecutionProvider"]
        with self.assertWarnsRegex(UserWarning, "Tensorrt"):
            session = plait.InferenceSession(model(), providers=providers)
        self.assertEqual(session.get_providers(), ["CPUExecutionProvider"])


class WithPyTorch(unittest.TestCase):
    def setUp(self):
        graph = plait.Graph()
        graph.output("y", plait.softmax(graph.input("x", "bf16", ["n", 2])))
        self.session = plait.Session(graph)
        self.want = torch.softmax(torch.tensor(X, dtype=torch.bfloat16), 1).float()

    def test_tensors_are_read_and_written_in_place(self):
        x, y = torch.zeros(2, 3, dtype=torch.bfloat16).T, torch.empty(3, 2, dtype=torch.bfloat16)
        run = self.session.bind({"x": x}, {"y": y})
        x += torch.tensor(X)
        del x  # The run keeps the memory.
        run.run()
        assert_allclose(y.float(), self.want, rtol=2**-8)

    def test_autograd_refuses_a_tensor_that_a_run_has_overwritten(self):
        x, y = torch.tensor(X, dtype=torch.bfloat16), torch.ones(3, 2, dtype=torch.bfloat16)
        bound = self.session.bind({"x": x}, {"y": y})
        for run in bound.run, lambda: self.session.run({"x": x}, out={"y": y}):
            loss = (torch.ones(3, 2, dtype=y.dtype, requires_grad=True) * y).sum()
            run()
            self.assertRaisesRegex(RuntimeError, "inplace", loss.backward)
        with torch.inference_mode():
            self.session.run({"x": x}, out={"y": torch.empty_like(y)})

    def test_other_types_are_converted(self):
        for x in torch.tensor(X), torch.tensor(X).half(), X.astype(ml_dtypes.bfloat16):
            assert_allclose(self.session.run({"x": x})["y"], self.want, rtol=2**-8)

    def test_a_tensor_that_cannot_be_shared_is_refused_with_the_reason(self):
        x = torch.tensor(X, requires_grad=True)
        self.assertRaisesRegex(ValueError, "x: .*detach", self.session.run, {"x": x})
        x = torch.complex(torch.zeros(3, 2), -torch.tensor(X)).conj().imag
        self.assertRaisesRegex(ValueError, "x: .*resolve_neg", self.session.run, {"x": x})
