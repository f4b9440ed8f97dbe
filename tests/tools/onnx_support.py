"""Running Plait and ONNX Runtime on one model."""

import collections
import json
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import ml_dtypes  # noqa: F401 (It gives NumPy bfloat16.)
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from program import EMULATED, PLAIT
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
MANUAL = (ROOT / "docs/onnx.md").read_text()
onnxruntime.set_default_logger_severity(3)


class Refused(Exception):
    """Plait took something for bad input."""


def listed(heading):
    """The operators under a heading of the manual."""
    return set(re.findall(r"`([A-Z]\w+)`", MANUAL.split(f"### {heading}\n")[1].split("\n#")[0]))


def model_of(nodes, inputs, outputs, initializers, opset):
    """A model whose inputs are declared like these arrays."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(x, name) for name, x in initializers.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def plait(*args, cwd=None, program=PLAIT):
    command = [program, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    if result.returncode == 2:
        raise Refused(result.stderr)
    assert result.returncode == 0, f"exit status {result.returncode}: {result.stderr}"
    return result.stdout


def run(model, inputs, *options, cwd=None, gpus=None):
    """With `gpus`, it runs on those emulated ones."""
    with tempfile.TemporaryDirectory() as scratch:
        fed, results = f"{scratch}/in.safetensors", f"{scratch}/out.safetensors"
        save_file(inputs, fed)
        arguments = [model, "-i", fed, "-o", results, "--devices", gpus or "cpu", *options]
        plait("run", *arguments, cwd=cwd, program=EMULATED if gpus else PLAIT)
        return load_file(results)


def plan(model, *options):
    return json.loads(plait("plan", model, "--json", "--devices", "cpu", *options))


def operators(model, *options):
    """How often each operator is among the nodes that run."""
    listing = plait("plan", model, "--devices", "cpu", *options)
    return collections.Counter(re.findall(r" = (\w+)\(", listing))


def reference(model):
    """A function that runs the model as it is written, with no rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # ONNX Runtime 1.24 may put 8-bit values in a buffer that it sized for 4-bit ones.
    options.enable_mem_reuse = False
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def error_of(got, want):
    """The worst difference, as a share of its output's largest value."""
    assert {n: x.shape for n, x in got.items()} == {n: x.shape for n, x in want.items()}
    return np.max([np.abs(got[name] - x).max() / np.abs(x).max() for name, x in want.items()])


class ModelTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def save(self, nodes, shapes, opset=18, initializers=(), name="model.onnx"):
        """A model with these f32 inputs, whose output is y."""
        inputs = [helper.make_tensor_value_info(n, 1, shape) for n, shape in shapes.items()]
        outputs = [helper.make_tensor_value_info("y", 1, None)]
        graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
        opsets = [helper.make_opsetid("", opset)]
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path

    def write(self, nodes, inputs, stored=None, name="model.onnx"):
        """A model of any domain with these inputs. Its outputs are the values that start with y."""
        outputs = [output for node in nodes for output in node.output if output.startswith("y")]
        model = model_of(nodes, inputs, outputs, stored or {}, 21)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(model, self.folder / name)
        return self.folder / name

    def check_against_peer(self, model, inputs, tolerance, *options):
        """Each output equals ONNX Runtime's, within a share of its largest value."""
        got = run(model, inputs, *options)
        for name, want in reference(model)(inputs).items():
            limit = tolerance * np.abs(want).max()
            np.testing.assert_allclose(got[name], want, 0, limit, err_msg=name, strict=True)
