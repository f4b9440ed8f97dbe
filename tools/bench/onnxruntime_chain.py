"""Prints the seconds that ONNX Runtime takes for a chain of 1,000 softmaxes of 16 values."""

import statistics
import time

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

LENGTH = 1000
SHAPE = [1, 16]


def seconds_on(threads: int) -> float:
    nodes = [helper.make_node("Softmax", [f"v{i}"], [f"v{i + 1}"]) for i in range(LENGTH)]
    first, last = (
        helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, SHAPE) for i in (0, LENGTH)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    y = np.empty_like(x)
    binding = session.io_binding()
    binding.bind_cpu_input(first.name, x)
    binding.bind_output(last.name, "cpu", 0, np.float32, SHAPE, y.ctypes.data)
    times = []
    for _ in range(500):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    print(min(seconds_on(1), seconds_on(2)))
