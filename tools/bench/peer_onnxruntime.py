"""ONNX Runtime's side of each case."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from safetensors.numpy import load_file


def small_model(work: str, tensors: dict[str, np.ndarray]) -> bytes:
    if work == "rms_norm":
        nodes = [helper.make_node("RMSNormalization", ["x", "gamma"], ["y0"], epsilon=1e-5)]
    else:
        names = ["x", *(f"v{i}" for i in range(999 if work == "chain" else 0)), "y0"]
        nodes = [
            helper.make_node("Softmax", [a], [b]) for a, b in zip(names, names[1:], strict=False)
        ]
    ports = {
        n: helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in tensors.items()
    }
    output = ports.pop("y0")
    graph = helper.make_graph(nodes, work, list(ports.values()), [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return bytes(model.SerializeToString())


def bound(
    model: str | bytes, tensors: dict[str, np.ndarray], threads: int, quantised: bool = False
) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    binding = session.io_binding()
    for port in session.get_inputs():
        binding.bind_cpu_input(port.name, tensors[port.name])
    name = session.get_outputs()[0].name
    result = np.empty_like(tensors[name])
    binding.bind_output(name, "cpu", 0, np.float32, result.shape, result.ctypes.data)

    def run() -> object:
        session.run_with_iobinding(binding)
        return result, tensors  # The binding does not keep them alive.

    run()
    # Roundings to int8 fall differently on the two sides. accuracy.py measures what that costs.
    order, tolerance = (2, 0.3) if quantised else (np.inf, 2e-4)
    error = np.linalg.norm((result - tensors[name]).ravel(), order)
    assert error <= tolerance * np.linalg.norm(result.ravel(), order), f"{name} is off by {error}"
    return run


def load(work: str, trial: Path, model: Callable[[str], str]) -> list[Callable[[], object]]:
    """Small work may be faster on one thread."""
    tensors = load_file(trial)
    if work in ["minilm", "minilm-int8", "distilgpt2", "resnet", "mobilenet", "whisper"]:
        return [bound(model(work), tensors, 2, quantised=work.endswith("int8"))]
    return [bound(small_model(work, tensors), tensors, threads) for threads in [1, 2]]
