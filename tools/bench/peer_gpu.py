"""The peers' side of the GPU cases.

Eager PyTorch must agree with Plait on a small trial. A peer then draws operands of the full size on
its own device, and must agree with eager PyTorch on those.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_pytorch
import torch
from gpu_pytorch import Tensors, Work
from safetensors.torch import load_file

# A peer queues this many calls before it waits, which hides Python's time between them.
CALLS = 4
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Difference(Exception):
    """Two programs have not done the same work."""


def require_agreement(results: Tensors, expected: Tensors, half: bool, whose: str) -> None:
    for name, result in results.items():
        want = expected[name].float()
        error = float((result.float() - want).norm() / want.norm())
        if not error <= (3e-2 if half else 1e-3):
            raise Difference(f"its {name} is off from {whose} by {error:.2g} of the norm")


def draw(case: dict[str, Any], kind: str, device: str) -> Tensors:
    """Draws the case's "inputs" or "params", distributed as in gpu_cases.cc."""
    tensors = {}
    for name, (dtype, shape) in case[kind].items():
        if dtype == "bool":
            tensors[name] = torch.rand(shape, device=device) < 0.25
        elif dtype == "i64":
            tensors[name] = torch.randint(case["ids"], shape, device=device)
        else:
            deviation = 1 if shape and kind == "inputs" else 256 if name == "dy" else 0.05
            values = torch.empty(shape, dtype=FLOATS[dtype], device=device)
            tensors[name] = values.normal_(0, deviation)
    return tensors


def forms_of(peer: str, name: str, inputs: Tensors, params: Tensors, like: Tensors) -> list[Work]:
    if peer == "ONNX Runtime":
        import gpu_onnxruntime

        return [gpu_onnxruntime.work_of(name, inputs, params, like)]
    work = gpu_pytorch.work_of(name, inputs, params, compiled=peer == "torch.compile")
    # Only a whole model has kernels so short that launching them takes longer.
    if name == "MiniLM" and inputs["input_ids"].is_cuda:
        return [work, gpu_pytorch.replayed(work)]
    return [work]


def prepare(description: str, device: str) -> None:
    """Fills torch.compile's cache. Eight of these may run beside the tests, so each has a limit."""
    if device.startswith("cuda"):
        torch.cuda.set_per_process_memory_fraction(1 / 16, device)
    case = json.loads(description)
    if not gpu_pytorch.knows(case["work"]):
        return
    inputs, params = draw(case, "inputs", device), draw(case, "params", device)
    gpu_pytorch.work_of(case["work"], inputs, params, compiled=True)()


def load(peer: str, description: str, device: str, trial: Path) -> list[Callable[[], object]]:
    """Returns the ways to do the work CALLS times. gpu_timing.cc writes `description`."""
    case = json.loads(description)
    name = case["work"]
    half = any(dtype.endswith("16") for dtype, _ in (case["inputs"] | case["params"]).values())
    if not gpu_pytorch.knows(name):
        raise NotImplementedError("it has no form for this")
    if peer == "ONNX Runtime":
        import gpu_onnxruntime

        if not gpu_onnxruntime.knows(name, case["inputs"]):
            raise NotImplementedError("it has no form for this")
    plait = {key: x.to(device, copy=True) for key, x in load_file(trial).items()}
    inputs, params = ({key: plait[key] for key in case[kind]} for kind in ["inputs", "params"])
    require_agreement(gpu_pytorch.work_of(name, inputs, params)(), plait, half, "Plait's")

    torch.manual_seed(0)
    inputs, params = draw(case, "inputs", device), draw(case, "params", device)

    def wait() -> None:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)

    def repeated(work: Work) -> Callable[[], object]:
        def run() -> None:
            for _ in range(CALLS):
                work()
            wait()

        run()
        return run

    eager = gpu_pytorch.work_of(name, inputs, params)()
    wait()  # ONNX Runtime has a stream of its own.
    forms = forms_of(peer, name, inputs, params, eager)
    for form in forms:
        require_agreement(form(), eager, half, "eager PyTorch's")
    return list(map(repeated, forms))
