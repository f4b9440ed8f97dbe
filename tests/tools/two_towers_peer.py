"""The two-tower example against PyTorch: small towers, or the published ones if
PLAIT_LARGE_MODELS is set."""

import copy
import json
import logging
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from mpi_test import LOOPBACK, MPIRUN
from onnx_support import ROOT
from program import PLAIT
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_model

sys.path.insert(0, str(ROOT / "examples/two_towers"))
import check_towers  # noqa: E402
import make_task  # noqa: E402

LARGE = bool(os.environ.get("PLAIT_LARGE_MODELS"))
EMULATED = ROOT / "build/plait-emulated"
STEPS, BATCH = 20, 11
WIDTH, RATE = (384, 3e-5) if LARGE else (32, 2e-3)
SMALL = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
ON_THREE = "--mesh dp=3 --auto-shard"


def tokenise(captions):
    """Each word is a token, but for the last of some captions, which is padding."""
    words = ["[PAD]", *sorted(set(" ".join(captions).split()))]
    ids = np.array([[words.index(word) for word in caption.split()] for caption in captions])
    mask = np.ones_like(ids)
    mask[:, -1] = ids[:, -1] != words.index("grey")
    return ids, mask


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.bert = model

    def forward(self, ids, mask, types):
        return self.bert(ids, mask, types).last_hidden_state


def export_text_tower(model, path, **options):
    """It uses the older exporter, and the image tower the newer one."""
    names = ["ids", "mask", "types"]
    inputs = tuple(torch.ones(2, 5, dtype=torch.long) for _ in names)
    axes = dict.fromkeys(names, {0: "batch", 1: "seq"})
    tower = Hidden(model).eval()
    torch.onnx.export(
        tower, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False, **options
    )


def fresh_bert():
    return hf.BertModel(hf.BertConfig(**SMALL, intermediate_size=64, vocab_size=40)).eval()


def write_small_towers(folder):
    torch.manual_seed(0)
    image = hf.Dinov2Model(hf.Dinov2Config(**SMALL, mlp_ratio=2, image_size=make_task.SIDE)).eval()
    text = fresh_bert()
    with torch.no_grad():
        for weight in [*image.parameters(), *text.parameters()]:
            weight += 0.02 * torch.randn_like(weight)
    make_task.export_image_tower(image, folder / "image.onnx")
    export_text_tower(text, folder / "text.onnx")
    save_model(image, folder / "image.safetensors")
    save_model(text, folder / "text.safetensors")
    make_task.write_task(folder, tokenise)
    return image, text


def train_in_pytorch(image, text, pairs):
    logit_scale = torch.tensor(2.66, requires_grad=True)
    params = [*image.parameters(), *text.parameters(), logit_scale]
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in params if p.ndim < 2], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=RATE)
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda i: (i + 1) / 10 if i < 10 else (1 + math.cos(math.pi * (i - 10) / 110)) / 2,
    )
    losses = []
    for step in range(STEPS):
        rows = {n: torch.from_numpy(x[step * BATCH : (step + 1) * BATCH]) for n, x in pairs.items()}
        words = text(rows["ids"], rows["mask"]).last_hidden_state * rows["mask"][..., None]
        a, b = map(
            torch.nn.functional.normalize,
            [image(rows["pixels"].float()).pooler_output, words.sum(1)],
        )
        logits, labels = logit_scale.exp() * a @ b.T, torch.arange(BATCH)
        loss = sum(torch.nn.functional.cross_entropy(x, labels) for x in [logits, logits.T]) / 2
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1)
        optimiser.step()
        rate.step()
        losses.append(loss.item())
    return losses


class TwoTowers(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.enterClassContext(warnings.catch_warnings(action="ignore"))
        logging.disable(logging.WARNING)
        if LARGE:
            subprocess.run([sys.executable, make_task.__file__, cls.folder], check=True)
            cls.towers = [
                hf.AutoModel.from_pretrained(n) for n in [make_task.IMAGE, make_task.TEXT]
            ]
        else:
            cls.towers = write_small_towers(cls.folder)
        cls.graph = json.loads(re.sub("//.*", "", (cls.folder / "train.json").read_text()))
        cls.graph["params"][1].update(shape=[WIDTH], value=WIDTH**-0.5)
        cls.tuned = copy.deepcopy(cls.towers)
        cls.losses = train_in_pytorch(*cls.tuned, load_file(cls.folder / "pairs.safetensors"))
        held_out = load_file(cls.folder / "held_out.safetensors")
        cls.held_out = {name: x[:16] for name, x in held_out.items()}

    def train(self, options, program=(PLAIT,), text="text.onnx", status=0, **optimiser):
        """Returns what the run says."""
        graph = copy.deepcopy(self.graph)
        graph["nodes"][1]["file"] = text
        next(n for n in graph["nodes"] if n["op"] == "adamw").update(lr=RATE, **optimiser)
        (self.folder / "train.json").write_text(json.dumps(graph))
        options = options if "--devices" in options else f"{options} --devices cpu"
        common = "run train.json -i pairs.safetensors --log log.csv --overwrite"
        command = [*program, *common.split(), *options.split()]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr

    def logged(self, column):
        values = np.genfromtxt(self.folder / "log.csv", delimiter=",", names=True)[column]
        return values[~np.isnan(values)]

    def check_steps(self, options, program=(PLAIT,)):
        with self.subTest(options=options, program=program):
            self.train(f"--batch {BATCH} --steps {STEPS} {options}", program)
            error = np.abs(self.logged("loss") - self.losses).max()
            print(f"{Path(program[0]).name} {options}: the losses are off by {error:.1e}")
            self.assertLess(error, 1e-3)

    def test_steps_match_pytorch(self):
        for options in ["", ON_THREE, f"{ON_THREE} --fully-shard", "--micro-batch 4"]:
            self.check_steps(options)

    @unittest.skipUnless(shutil.which("mpirun"), "it needs MPI")
    def test_steps_match_pytorch_in_three_processes(self):
        three = (*MPIRUN, *LOOPBACK, "-n", "3", PLAIT, "--mpi")
        for options in [ON_THREE, f"{ON_THREE} --fully-shard --micro-batch 3"]:
            self.check_steps(f"{options} --threads 1", three)

    @unittest.skipUnless(EMULATED.exists() and not LARGE, "it needs small towers and emulated GPUs")
    def test_steps_match_pytorch_on_emulated_gpus(self):
        self.check_steps("--devices cuda:0", (EMULATED,))
        gpus = "--devices cuda:0,cuda:1,cuda:2"
        self.check_steps(f"{gpus} {ON_THREE} --fully-shard --micro-batch 3", (EMULATED,))

    def test_the_exported_towers_are_those_that_pytorch_trains(self):
        exports = " ".join(
            f"--export {name}=tuned-{name}.onnx --export {name}=tuned-{name}.safetensors "
            f"--like {name}={name}.safetensors"
            for name in ["image", "text"]
        )
        self.train(f"--batch {BATCH} --steps {STEPS} {exports}")
        paths = [self.folder / f"tuned-{name}.onnx" for name in ["image", "text"]]
        in_onnx = check_towers.in_onnx_runtime(*paths, self.held_out)
        loaded = map(
            check_towers.load,
            copy.deepcopy(self.towers),
            [p.with_suffix(".safetensors") for p in paths],
        )
        np.testing.assert_allclose(
            check_towers.in_transformers(*loaded, self.held_out), in_onnx, 0, 1e-5
        )
        want = check_towers.in_transformers(*self.tuned, self.held_out)
        np.testing.assert_allclose(in_onnx, want, 0, 1e-3)
        self.assertGreater(
            np.abs(check_towers.in_transformers(*self.towers, self.held_out) - want).max(), 0.02
        )

    @unittest.skipIf(LARGE, "the example's README has this run")
    def test_retrieval_rises_well_above_chance(self):
        self.train("--batch 64 --steps 120 --shuffle 0 --validate held_out.safetensors")
        before, after = self.logged("val_retrieval")
        self.assertLess(before, 4 / 64)
        self.assertGreater(after, 16 / 64)

    def test_a_pattern_finds_the_weights_that_an_exporter_renamed(self):
        for name in ["image", "text"]:
            export = f"--export {name}=part.safetensors --like {name}={name}.safetensors"
            said = self.train(f"--batch 4 --steps 1 {export}", params=[f"{name}.*layer.0.*query.*"])
            self.assertIn("training 3 of", said)
            before, after = (load_file(self.folder / f"{n}.safetensors") for n in [name, "part"])
            changed = [n.split("query.")[1] for n, x in before.items() if (x != after[n]).any()]
            self.assertEqual(sorted(changed), ["bias", "weight"])

    @unittest.skipIf(LARGE, "published weights are all different")
    def test_merged_tensors_are_refused_before_training_and_the_remedy_works(self):
        fresh = fresh_bert()
        save_model(fresh, self.folder / "fresh.safetensors")
        options = "--batch 4 --steps 2 --export text=out.safetensors --like text=fresh.safetensors"
        export_text_tower(fresh, self.folder / "fresh.onnx")
        said = self.train(options, text="fresh.onnx", status=2)
        self.assertRegex(said, r"LayerNorm\.\w+ \(it equals .*keep_initializers_as_inputs=True")
        self.assertNotIn("running", said)

        remedy = {"do_constant_folding": False, "keep_initializers_as_inputs": True}
        export_text_tower(fresh, self.folder / "fresh.onnx", **remedy)
        self.train(
            f"{options} --export text=out.onnx --export image=image-2.onnx", text="fresh.onnx"
        )
        got = check_towers.in_onnx_runtime(
            self.folder / "image-2.onnx", self.folder / "out.onnx", self.held_out
        )
        loaded = check_towers.load(fresh, self.folder / "out.safetensors")
        want = check_towers.in_transformers(self.towers[0], loaded, self.held_out)
        np.testing.assert_allclose(got[1], want[1], 0, 1e-5)

    def test_an_export_never_replaces_the_original_or_another_model(self):
        for options, words in {
            "--export text=text.onnx": "the original model",
            "--export text=text.safetensors --like text=text.safetensors": "--like",
            "--export txet=x.onnx": "image, text",
            "--export x.onnx": "which model",
            "--like text=text.safetensors": "needs --export text=",
        }.items():
            self.assertIn(words, self.train(f"--batch 4 --steps 1 {options}", status=2))


class Folding(torch.nn.Module):
    """It reads its table directly, and through a function that an exporter can fold."""

    def __init__(self, folded):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(50, 12))
        self.conv = torch.nn.Conv1d(50, 5, 1, bias=False)
        self.folded = folded

    def forward(self, x):
        return self.conv(x * self.table + self.folded(self.table))


class OneModel(unittest.TestCase):
    def test_a_param_that_was_also_folded_into_a_constant_is_not_exported(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(warnings.catch_warnings(action="ignore"))
        logging.disable(logging.WARNING)
        parts = [lambda t: t[3], lambda t: t[:, 2:3], lambda t: t[torch.tensor([4])]]
        parts += [lambda t: 2 * t, lambda t: t[0, 0]]
        cases = [(part, dynamo) for part in parts for dynamo in [False, True]]
        cases += [(torch.exp, True), (torch.sum, True)]
        cases += [(lambda t: t.mean().expand(t.shape), True)]
        x = torch.randn(1, 50, 12)

        def export(model, changed):
            tuned = {changed: model.state_dict()[changed].numpy() + 1}
            save_file(tuned, folder / "w.safetensors")
            command = "run m.onnx --random 0 --weights w.safetensors --like m.safetensors"
            command += " --export out.safetensors --overwrite"
            return subprocess.run(
                [PLAIT, *command.split()], cwd=folder, capture_output=True, text=True
            )

        for i, (folded, dynamo) in enumerate(cases):
            with self.subTest(i):
                model = Folding(folded).eval()
                save_model(model, folder / "m.safetensors")
                torch.onnx.export(model, (x,), folder / "m.onnx", dynamo=dynamo, verbose=False)
                why = "is also" if dynamo else "may be"
                self.assertIn(f"table (it {why} folded into", export(model, "table").stderr)
                # The older exporter does not say which weight it folded.
                self.assertEqual(export(model, "conv.weight").returncode, 0 if dynamo else 2)
                remedy = {"optimize": False} if dynamo else {"do_constant_folding": False}
                torch.onnx.export(
                    model, (x,), folder / "m.onnx", dynamo=dynamo, verbose=False, **remedy
                )
                self.assertEqual(export(model, "table").returncode, 0)

        # A constant that only has some of the table's values does not depend on it.
        model = Folding(lambda _: pair).eval()
        pair = model.table.detach()[7, 3:5].reshape(2, 1, 1).clone()
        save_model(model, folder / "m.safetensors")
        torch.onnx.export(model, (x,), folder / "m.onnx", verbose=False)
        done = export(model, "table")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_other_weights_go_into_the_model_that_was_run(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        layer = torch.nn.Linear(3, 400).eval()
        torch.onnx.export(layer, (torch.ones(1, 3),), folder / "m.onnx", verbose=False)
        weight = np.arange(1200, dtype="f4").reshape(400, 3)
        save_file({"weight": weight}, folder / "w.safetensors")
        options = "run m.onnx --random 0 --weights w.safetensors --export t.onnx"
        command = [PLAIT, *options.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        again = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        self.assertIn("a model is there already", again.stderr)
        (folder / "m.onnx.data").unlink()
        session = check_towers.onnxruntime.InferenceSession(folder / "t.onnx")
        [got] = session.run(None, {"input": np.ones((1, 3), "f4")})
        np.testing.assert_allclose(got[0], weight.sum(1) + layer.bias.detach().numpy(), 1e-6)
