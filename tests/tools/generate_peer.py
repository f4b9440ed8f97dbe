"""`plait generate` against transformers, on small models that are exported here.

PLAIT_LARGE_MODELS=1 adds SmolLM2, as Optimum and onnxruntime-genai export it.
"""

import json
import logging
import os
import subprocess
import unittest
import warnings
from dataclasses import replace
from pathlib import Path

import exports
import numpy as np
import torch
import transformers as hf
from onnx_support import ROOT, ModelTest, Refused, plait
from plait import Generator, Session
from program import PLAIT
from safetensors.numpy import load_file

EMULATED = ROOT / "build/plait-emulated"
TP3 = ["--mesh", "tp=3", "--auto-shard"]


class WithPast(torch.nn.Module):
    """A language model whose cache is a flat list of tensors, as exporters need it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, past):
        cache = hf.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export_with_past(model, key_heads, path):
    names = [f"{layer}.{part}" for layer in range(2) for part in ["key", "value"]]
    past = [torch.zeros(2, key_heads, 5, 8) for _ in names]
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            WithPast(model).eval(),
            (torch.zeros(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), past),
            path,
            input_names=["input_ids", "attention_mask", *(f"past_key_values.{n}" for n in names)],
            output_names=["logits", *(f"present.{n}" for n in names)],
            dynamic_shapes=[
                {0: "batch", 1: "seq"},
                {0: "batch", 1: "total"},
                [{0: "batch", 2: "past"}] * len(past),
            ],
            verbose=False,
        )


def greedy(model, prompt, count):
    ids = torch.from_numpy(prompt)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    text = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return text[0, ids.shape[1] :].tolist()


class Generation(ModelTest):
    def generate(self, model, prompt, count, *options, program=PLAIT, devices="cpu"):
        np.save(self.folder / "prompt.npy", prompt)
        command = [program, "generate", model, "-i", f"input_ids={self.folder}/prompt.npy"]
        command += ["--new-tokens", count, "--devices", devices, "--json", *options]
        report = json.loads(subprocess.check_output(map(str, command), stderr=subprocess.DEVNULL))
        self.assertGreater(min(report["prompt_tokens_per_s"], report["new_tokens_per_s"]), 0)
        return report["tokens"]

    def check_reproducible(self, model, prompt):
        """The logits have the same bits on each mesh, and after a prompt as after steps."""
        seen = set()
        for tp in [1, 2, 3]:
            options = {"devices": "cpu", "for_generation": True, "reproducible": True}
            chat = Generator(Session(model, mesh={"tp": tp}, **options), capacity=64)
            list(chat.generate(prompt, new_tokens=8))
            seen.add(chat.logits.tobytes())
            text = chat.tokens[:-1]
            chat.truncate(0)
            list(chat.generate(text, new_tokens=1))
            seen.add(chat.logits.tobytes())
        self.assertEqual(len(seen), 1)

    def check_small(self, name, key_heads):
        # With small weights, a model repeats a token or two whatever its cache holds.
        family = exports.FAMILIES[name]
        model = exports.small_model(
            replace(family, small={**family.small, "initializer_range": 0.4})
        )
        path = self.folder / "model.onnx"
        export_with_past(model, key_heads, path)
        prompt = np.random.default_rng(0).integers(0, 99, (1, 11))
        want = greedy(model, prompt, 40)
        self.assertGreater(len(set(want)), 12)
        for options in [[], TP3, ["--chunk", 4], ["--no-fuse"]]:
            self.assertEqual(self.generate(path, prompt, 40, *options), want, options)
        self.check_reproducible(path, prompt[0])
        if EMULATED.exists():
            gpus = {"program": EMULATED, "devices": "cuda:0,cuda:1,cuda:2"}
            self.assertEqual(self.generate(path, prompt, 40, *TP3, **gpus), want)
        return path, prompt, want

    def test_gpt2_gives_the_greedy_tokens_of_transformers(self):
        path, _, _ = self.check_small("gpt2", 6)
        with self.assertRaisesRegex(Refused, "does not have positions for"):
            fed = f"input_ids={self.folder}/prompt.npy"
            plait("generate", path, "-i", fed, "--devices", "cpu", "--new-tokens", 2000)

    def test_llama_gives_them_too_and_the_options_do_what_they_say(self):
        path, prompt, want = self.check_small("llama", 3)
        stopped = want[: want.index(want[9]) + 1]
        first, again, other = (
            self.generate(path, prompt, 20, "--temperature", 1, "--seed", n) for n in [7, 7, 8]
        )
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)
        self.assertEqual(self.generate(path, prompt, 9, "--temperature", 9, "--top-k", 1), want[:9])

        def command(*options):
            fed = f"input_ids={self.folder}/prompt.npy"
            return plait("generate", path, "-i", fed, "--devices", "cpu", *options, cwd=self.folder)

        printed = command("--new-tokens", 40, "--stop-token", want[9], "-o", "out.safetensors")
        self.assertEqual(printed, " ".join(map(str, stopped)) + "\n")
        self.assertEqual(load_file(self.folder / "out.safetensors")["tokens"].tolist(), [stopped])
        command("--new-tokens", 0, "-o", "out")
        self.assertEqual(np.load(self.folder / "out/tokens.npy").shape, (1, 0))
        self.assertRegex(
            command("--new-tokens", 3, "--profile"), "each later token(.|\n)*attention"
        )
        with self.assertRaisesRegex(Refused, "the cache is full: it has room for 12 tokens"):
            command("--new-tokens", 9, "--dim", "capacity=12", "-o", "cut.safetensors")
        saved = load_file(self.folder / "cut.safetensors")["tokens"].tolist()
        self.assertEqual(saved, [want[: 13 - prompt.size]])
        with self.assertRaisesRegex(Refused, "token 99999 is not in the vocabulary"):
            command("--new-tokens", 3, "--stop-token", 99999)
        with self.assertRaisesRegex(Refused, "the temperature cannot be -1"):
            command("--new-tokens", 3, "--temperature", -1)
        np.save(self.folder / "prompt.npy", np.zeros((2, 3), np.int64))
        with self.assertRaisesRegex(Refused, r"shape \[1, L\].* not i64\[2, 3\]"):
            command("--new-tokens", 3)

    @unittest.skipUnless(os.getenv("PLAIT_LARGE_MODELS"), "it takes gigabytes and minutes")
    def test_smollm2_gives_the_greedy_tokens_of_transformers(self):
        models = Path(subprocess.check_output([ROOT / "tools/dev", "models"], text=True).strip())
        tokenizer = hf.AutoTokenizer.from_pretrained(models / "smollm2")
        chat = [{"role": "user", "content": "Explain how a rainbow forms, step by step."}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = np.array([tokenizer.encode(text)])
        model = hf.AutoModelForCausalLM.from_pretrained(models / "smollm2", dtype=torch.float32)
        want = greedy(model, prompt, 64)
        for exporter in ["optimum", "genai"]:
            for options in [[], TP3]:
                path = models / f"smollm2-{exporter}/model.onnx"
                self.assertEqual(self.generate(path, prompt, 64, *options), want, (path, options))
            self.check_reproducible(path, prompt[0])
