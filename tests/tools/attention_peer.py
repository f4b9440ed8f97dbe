"""Attention and its gradients against PyTorch in f64, in every split, on CPUs and emulated GPUs."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
import torch.nn.functional as F
from program import PLAIT
from safetensors.torch import load_file, save_file

EMULATED = PLAIT.with_name("plait-emulated")
TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.bool: "bool"}
TOLERANCES = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# Each case has B, H, G, Lq, Lk, D, E, then `causal`, and the mask's kind and shape.
CASES = [
    (2, 4, 2, 70, 70, 32, 32, True, None, None),
    (2, 4, 4, 9, 133, 32, 32, "bottom_right", "hides", (2, 1, 1, 133)),
    (3, 3, 1, 67, 20, 16, 24, "bottom_right", "adds", (3, 67, 20)),
    (1, 2, 2, 21, 35, 64, 64, "top_left", "adds", (1, 1, 35)),
    (2, 6, 2, 30, 11, 12, 12, False, "hides", (30, 11)),
]
# Each split gives the axes of the queries and of the keys over the mesh's `a`, then over its `b`.
SPLITS = {
    "whole": [],
    "batch": [(0, 0)],
    "heads": [(1, 1)],
    "sequence": [(2, 2)],
    "queries alone": [(2, None)],
    "keys alone": [(None, 2)],
    "features": [(3, 3)],
    "sequence and heads": [(2, 2), (1, 1)],
    "sequence twice": [(2, 2), (2, 2)],
}


def inputs_of(case, dtype):
    b, h, g, lq, lk, d, e, _, kind, shape = case
    sizes = {"q": (b, h, lq, d), "k": (b, g, lk, d), "v": (b, g, lk, e), "dy": (b, h, lq, e)}
    inputs = {name: torch.randn(size).to(dtype) for name, size in sizes.items()}
    if kind:
        inputs["mask"] = (
            torch.rand(shape) < 0.3 if kind == "hides" else torch.randn(shape).to(dtype)
        )
    if kind == "hides":
        inputs["mask"][1] = True  # Some rows are wholly hidden.
    return inputs


def in_pytorch(inputs, causal):
    x = {n: t.double().requires_grad_() for n, t in inputs.items() if t.is_floating_point()}
    lq, lk = x["q"].shape[2], x["k"].shape[2]
    diagonal = lk - lq if causal == "bottom_right" else 0 if causal else lk
    hidden = torch.ones(lq, lk, dtype=torch.bool).triu(diagonal + 1)
    if "mask" in inputs and "mask" not in x:
        hidden = hidden | inputs["mask"]
    bias = torch.where(hidden, -torch.inf, x.get("mask", torch.zeros((), dtype=torch.float64)))
    y = F.scaled_dot_product_attention(x["q"], x["k"], x["v"], bias, enable_gqa=True)
    seed = x.pop("dy")
    gradients = torch.autograd.grad(y, list(x.values()), seed)
    return {"y": y.detach()} | {f"d{name}": g for name, g in zip(x, gradients, strict=True)}


def placement(name, tensor, split):
    """A split over one mesh axis is uneven, and has an empty piece."""
    axes = [pair[name in "kv"] for pair in split if name != "mask"]
    placed = {over: {"shard": x} for over, x in zip("ab", axes, strict=False) if x is not None}
    if len(axes) == 1 and placed:
        length = tensor.shape[axes[0]]
        placed["a"]["sizes"] = [length - length // 3, 0, length // 3]
    return placed


def graph_of(inputs, wanted, split):
    """All the cases share one graph, and the names of case i end in i."""
    declared, nodes = [], []
    for i, case in enumerate(CASES):
        for name, x in inputs[i].items():
            port = {"name": f"{name}{i}", "dtype": TYPES[x.dtype], "shape": list(x.shape)}
            declared.append(port | {"placement": placement(name, x, split)})
        read = [f"{name}{i}" for name in inputs[i] if name != "dy"]
        nodes.append({"op": "attention", "in": read, "out": [f"y{i}"], "causal": case[7]})
        wrt = read[: len(wanted[i]) - 1]
        gradients = {"wrt": wrt, "out": [f"d{name}" for name in wrt]}
        nodes.append({"op": "grad", "of": [f"y{i}"], "seed": [f"dy{i}"]} | gradients)
    mesh = [{"name": "a", "size": 3 if split else 1}, {"name": "b", "size": max(len(split), 1)}]
    outputs = list(numbered(wanted))
    return {"plait": 1, "mesh": mesh, "inputs": declared, "nodes": nodes, "outputs": outputs}


def numbered(cases):
    return {f"{name}{i}": x for i, tensors in enumerate(cases) for name, x in tensors.items()}


class Attention(unittest.TestCase):
    def check(self, program, devices):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        torch.manual_seed(0)
        for dtype, tolerance in TOLERANCES.items():
            inputs = [inputs_of(case, dtype) for case in CASES]
            wanted = [in_pytorch(x, case[7]) for x, case in zip(inputs, CASES, strict=True)]
            save_file(numbered(inputs), folder / "in.safetensors")
            for name, split in SPLITS.items():
                (folder / "graph.json").write_text(json.dumps(graph_of(inputs, wanted, split)))
                command = ["run", "graph.json", "-i", "in.safetensors", "-o", "out.safetensors"]
                command += ["--devices", devices if split else devices.split(",")[0]]
                ran = subprocess.run([program, *command], cwd=folder, capture_output=True)
                self.assertEqual(ran.returncode, 0, ran.stderr)
                got = load_file(folder / "out.safetensors")
                for output, want in numbered(wanted).items():
                    error = (got[output].double() - want).abs().max() / want.abs().max()
                    self.assertLessEqual(error, tolerance, f"{output} in {dtype}, split {name}")

    def test_the_cpu_matches_pytorch(self):
        self.check(PLAIT, "cpu")

    @unittest.skipUnless(EMULATED.exists(), "the emulated GPUs are not built")
    def test_emulated_gpus_match_pytorch(self):
        self.check(EMULATED, "cuda:0,cuda:1,cuda:2")
