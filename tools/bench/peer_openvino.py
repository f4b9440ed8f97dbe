"""OpenVINO's side of each case."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino
from safetensors.numpy import load_file

# It would otherwise compute in bf16 where the processor can, and leave out sibling threads.
SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_NUM_THREADS": 2,
    "ENABLE_HYPER_THREADING": True,
}


def bound(path: str, tensors: dict[str, np.ndarray], static: bool) -> Callable[[], object]:
    core = openvino.Core()
    model = core.read_model(path)
    inputs = {port.any_name: tensors[port.any_name] for port in model.inputs}
    if static:
        model.reshape({name: list(x.shape) for name, x in inputs.items()})
    request = core.compile_model(model, "CPU", SETTINGS).create_infer_request()

    def run() -> np.ndarray:
        return np.asarray(request.infer(inputs, share_inputs=True, share_outputs=True)[0])

    want = tensors[model.outputs[0].any_name]
    error = np.abs(run() - want).max()
    assert error <= 2e-4 * np.abs(want).max(), f"the result is off by {error}"
    return run


def load(work: str, trial: Path, model: Callable[[str], str]) -> list[Callable[[], object]]:
    """It fuses attention in different ways for fixed shapes and for open ones."""
    return [bound(model(work), load_file(trial), static) for static in [True, False]]
