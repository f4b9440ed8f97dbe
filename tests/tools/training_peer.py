"""The fine-tuning example against the same training in PyTorch. It needs WordNet."""

import math
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from minilm_peer import ROOT, embed
from safetensors.numpy import load_file
from transformers import AutoModel

sys.path.insert(0, str(ROOT / "examples/minilm"))
import finetune  # noqa: E402
import prepare  # noqa: E402

STEPS = 20
BATCH = finetune.BATCH  # Three devices cannot share it evenly.


def train_in_pytorch(inputs):
    model = AutoModel.from_pretrained(prepare.MODEL, add_pooling_layer=False).eval()
    log_scale = torch.tensor(math.log(20), requires_grad=True)
    params = [*model.parameters(), log_scale]
    groups = [
        {"params": [p for p in params if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in params if p.ndim < 2], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-4)
    rate = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda i: min((i + 1) / 10, (300 - i) / 290)
    )
    losses = []
    for step in range(STEPS):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        words, definitions = (
            embed(model, {n: inputs[f"{tower}.{n}"][rows] for n in ["input_ids", "attention_mask"]})
            for tower in finetune.LONGEST
        )
        logits = log_scale.exp() * words @ definitions.T
        labels = torch.arange(BATCH)
        loss = sum(torch.nn.functional.cross_entropy(x, labels) for x in [logits, logits.T]) / 2
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1)
        optimiser.step()
        rate.step()
        losses.append(loss.item())
    return model, losses


@unittest.skipUnless(finetune.WORDNET.exists(), "WordNet is not installed")
class FineTuning(unittest.TestCase):
    def test_losses_match_on_every_mesh_and_transformers_loads_the_result(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        task = finetune.write_task(folder, finetune.read_pairs()[: STEPS * BATCH])
        trained, want = train_in_pytorch(load_file(folder / "pairs.safetensors"))
        files = ["--log", folder / "log.csv", "--export", folder / "model.safetensors"]
        for mesh in ["dp=1", "dp=3", "dp=2,tp=2"]:
            finetune.plait(*task, "--batch", BATCH, "--mesh", mesh, *files, "--overwrite")
            got = np.genfromtxt(folder / "log.csv", delimiter=",", names=True)["loss"]
            print(f"{mesh}: the losses are off by {np.abs(got - want).max():.1e}")
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)

        shutil.copy(hf_hub_download(prepare.MODEL, "config.json"), folder)
        loaded, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        self.assertFalse(report["missing_keys"] or report["unexpected_keys"], report)
        text = prepare.tokenise(["a large body of salt water"])
        torch.testing.assert_close(embed(loaded, text), embed(trained, text), rtol=0, atol=1e-3)
