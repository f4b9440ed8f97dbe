"""A small exported BERT under --precision, against PyTorch's autocast, and in training mode."""

import json
import subprocess
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
import torch
from exports import FAMILIES, inputs_for, small_model
from program import PLAIT
from safetensors.numpy import load_file, save_file

EMULATED = PLAIT.with_name("plait-emulated")
SETTINGS = [[PLAIT, "--devices", "cpu"]]
if EMULATED.exists():
    SETTINGS.append([EMULATED, "--devices", "cuda:0,cuda:1", "--mesh", "dp=2", "--auto-shard"])
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
INPUTS = inputs_for(0, 4, 9)
STEPS = 8
# Without loss scaling, this factor would round most of the f16 gradients to 0.
FAINT = 2**-14


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = small_model(FAMILIES["bert"])
        self.bert.pooler = None
        self.bert.embeddings.word_embeddings.padding_idx = None  # ONNX does not record it.
        # This form adds the lowest f32 to hidden scores, and the last row of the batch is all so.
        self.bert.set_attn_implementation("eager")
        self.head = torch.nn.Linear(48, 8)

    def forward(self, input_ids, attention_mask):
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        y = self.head(hidden).float()
        return ((y - 1) ** 2 * attention_mask[..., None]).mean() * FAINT, y


def in_pytorch(dtype):
    """Returns the first step's outputs and gradients, and each step's loss."""
    model = Regression().eval()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-12, weight_decay=0)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    first, losses = {}, []
    for _ in range(STEPS):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss, y = model(*map(torch.from_numpy, INPUTS.values()))
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        gradients = torch.cat([param.grad.flatten() for param in model.parameters()])
        first = first or {"y": y.detach().numpy()[:-1], "gradients": gradients.numpy()}
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    return {**first, "losses": np.array(losses)}


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


class SmallBert(unittest.TestCase):
    def plait(self, program, *arguments):
        command = [program, *arguments]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def prepare(self, mode):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        save_file(INPUTS, self.folder / "in.safetensors")
        model = Regression().train(mode == torch.onnx.TrainingMode.TRAINING)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                tuple(map(torch.from_numpy, INPUTS.values())),
                self.folder / "model.onnx",
                input_names=list(INPUTS),
                output_names=["loss", "y"],
                dynamic_axes={name: {0: "batch"} for name in INPUTS},
                dynamo=False,
                do_constant_folding=False,
                training=mode,
            )
        self.plait(PLAIT, "import", "model.onnx", "-o", "graph.json")
        graph = json.loads((self.folder / "graph.json").read_text())
        names = [name for name, _ in model.named_parameters()]
        self.gradients = [f"d.{name}" for name in names]
        graph["nodes"] += [
            {"op": "grad", "of": ["loss"], "wrt": names, "out": self.gradients},
            {"op": "adamw", "in": ["loss", *names], "out": ["norm"], "lr": 1e-3, "eps": 1e-12},
        ]
        graph["outputs"] += self.gradients
        (self.folder / "graph.json").write_text(json.dumps(graph))

    def in_plait(self, program, *options):
        command = [program, "run", "graph.json", "-i", "in.safetensors", *options]
        self.plait(*command, "-o", "out.safetensors")
        self.plait(*command, "--steps", str(STEPS), "--log", "log.csv")
        first = load_file(self.folder / "out.safetensors")
        self.assertTrue(all(x.dtype == "f4" and np.isfinite(x).all() for x in first.values()))
        return {
            "y": first["y"][:-1],
            "gradients": np.concatenate([first[name].ravel() for name in self.gradients]),
            "losses": np.genfromtxt(self.folder / "log.csv", delimiter=",", names=True)["loss"],
        }

    def test_a_precision_is_as_close_to_f32_as_autocast_is(self):
        self.prepare(torch.onnx.TrainingMode.EVAL)
        exact = in_pytorch(None)
        for name, dtype in TYPES.items():
            plan = self.plait(PLAIT, "plan", "graph.json", "--dim", "batch=4", "--precision", name)
            for fused, result in {"attention": name, "gelu": name, "layer_norm": "f32"}.items():
                self.assertRegex(plan, rf"{result}\[.* = {fused}\(")
            theirs = in_pytorch(dtype)
            for setting in SETTINGS:
                ours = self.in_plait(*setting, "--precision", name)
                errors = {k: [distance(x[k], exact[k]) for x in (ours, theirs)] for k in exact}
                print(name, setting[2], {k: f"{a:.1e} for {b:.1e}" for k, (a, b) in errors.items()})
                for key in ["y", "gradients"]:
                    self.assertLess(errors[key][0], 1.5 * errors[key][1])
                self.assertLess(errors["losses"][0], torch.finfo(dtype).eps)

    def test_an_export_in_training_mode_drops_out_alike_on_every_device(self):
        self.prepare(torch.onnx.TrainingMode.TRAINING)
        nodes = json.loads((self.folder / "graph.json").read_text())["nodes"]
        self.assertEqual(
            [node["rate"] for node in nodes if node["op"] == "dropout"], [np.float32(0.1)] * 7
        )
        exact = in_pytorch(None)
        idle = ["-i", "in.safetensors", "-o", "out.safetensors", "--devices", "cpu"]
        self.plait(PLAIT, "run", "model.onnx", *idle)
        y = load_file(self.folder / "out.safetensors")["y"][:-1]
        self.assertLess(distance(y, exact["y"]), 1e-5)

        want = self.in_plait(*SETTINGS[0])
        self.assertGreater(distance(want["y"], exact["y"]), 0.1)
        for setting in [[*SETTINGS[0], "--mesh", "dp=3,tp=2", "--auto-shard"], *SETTINGS[1:]]:
            got = self.in_plait(*setting)
            for key in want:
                self.assertLess(distance(got[key], want[key]), 1e-4)
