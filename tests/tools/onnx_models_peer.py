"""Imported models against ONNX Runtime and PyTorch. PLAIT_LARGE_MODELS=1 adds real weights."""

import json
import os
import unittest

import exports
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from onnx_support import ModelTest, Refused, error_of, operators, plait, plan, reference, run
from onnxruntime.transformers.optimizer import optimize_model
from program import EMULATED
from safetensors.numpy import load_file
from transformers import AutoModel

MESHES = [[], *(["--auto-shard", "--mesh", mesh] for mesh in ["tp=2", "tp=3", "dp=2,tp=2", "sp=3"])]
TWO_WAYS = ["--auto-shard", "--mesh", "dp=2"]
SHAPES = [(1, 5), (3, 17), (4, 40)]
TOLERANCE = 2e-4


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def bert_inputs(batch, length):
    inputs = exports.inputs_for(0, batch, length)
    return {**inputs, "token_type_ids": inputs["input_ids"] % 2}


class Models(ModelTest):
    def compare(self, name, model, all_inputs):
        expect = reference(model)
        errors = []
        for inputs in all_inputs:
            want = expect(inputs)
            errors += [error_of(run(model, inputs, *mesh), want) for mesh in MESHES]
        print(f"{name}: off by {np.max(errors):.1e} of the largest output")
        self.assertLessEqual(np.max(errors), TOLERANCE)

    def check_split(self, model, dims, blocks, hidden_bytes):
        """Two all-reduces a block, which have each of two devices fetch a tensor's worth."""
        moves = plan(model, "--dim", dims, "--auto-shard", "--mesh", "tp=2")["moves"]
        self.assertEqual([move["bytes"] for move in moves], [2 * hidden_bytes] * 2 * blocks)

    def check_longest(self, model, inputs, dim, most):
        length = inputs["input_ids"].shape[1]
        with self.assertRaises(Refused) as refusal:
            run(model, inputs)
        fault = f'input_ids (input): axis 1 ("{dim}") is {length}'
        self.assertIn(
            f"error: {fault}, but the model allows at most {most}", str(refusal.exception)
        )

    def test_small_exports_match_are_fused_and_split(self):
        for name, family in exports.FAMILIES.items():
            model = exports.small_model(family)
            for exporter, opset in [("current", None), ("older", 14)]:
                with self.subTest(f"{name} from the {exporter} exporter"):
                    path = self.folder / f"{name}-{exporter}.onnx"
                    exports.export(model, family, path, family.image_size, opset)
                    inputs = [exports.inputs_for(family.image_size, *s) for s in SHAPES]
                    self.compare(path.stem, path, inputs)
                    batched = run(path, inputs[1], "--batch", 2)
                    self.assertLessEqual(error_of(batched, run(path, inputs[1])), TOLERANCE)

                    dims = "batch=3" if family.image_size else "batch=3,seq=17"
                    self.check_split(path, dims, 2, 3 * 17 * 48 * 4)
                    spelled_out = {"mean", "sqrt", "erf", "sigmoid"} - family.keeps
                    counts = operators(path, "--dim", dims)
                    self.assertFalse(spelled_out & set(counts))
                    self.assertEqual(counts["attention"], 2)
                    if name in {"bert", "gpt2", "clip_text"}:
                        self.check_longest(path, exports.inputs_for(0, 1, 65), "seq", 64)

    @unittest.skipUnless(os.getenv("PLAIT_LARGE_MODELS"), "they take gigabytes and minutes")
    def test_published_weights_match(self):
        for name, family in exports.FAMILIES.items():
            if not family.published:
                continue
            with self.subTest(name):
                model = family.model.from_pretrained(family.published, dtype=torch.float32)
                size = 224 if family.image_size else 0
                path = self.folder / f"{name}.onnx"
                exports.export(model, family, path, size)
                self.compare(family.published, path, [exports.inputs_for(size, *s) for s in SHAPES])

    def test_minilm_matches(self):
        self.compare("MiniLM", minilm(), [bert_inputs(*shape) for shape in SHAPES])

    def test_minilm_matches_after_onnx_runtimes_optimiser(self):
        optimised = optimize_model(minilm(), "bert", num_heads=12, hidden_size=384, opt_level=0)
        fused = optimised.get_fused_operator_statistics()
        kinds = ["EmbedLayerNormalization", "Attention", "BiasGelu"]
        self.assertEqual([fused[op] for op in kinds], [1, 6, 6])
        path = self.folder / "optimised.onnx"
        optimised.save_model_to_file(str(path))
        self.compare("optimised MiniLM", path, [bert_inputs(3, 17)])
        self.check_split(path, "batch_size=2,sequence_length=9", 6, 2 * 9 * 384 * 4)

    def test_too_many_tokens_are_blamed_on_their_input(self):
        self.check_longest(minilm(), bert_inputs(1, 600), "sequence_length", 512)

    def test_half_precision_t5_matches(self):
        family = exports.FAMILIES["t5"]
        model = exports.small_model(family)
        inputs = exports.inputs_for(0, 2, 9)
        want = model(*map(torch.from_numpy, inputs.values()))[0].numpy(force=True)
        exports.export(model.half(), family, self.folder / "t5.onnx", 0)
        theirs = error_of(reference(self.folder / "t5.onnx")(inputs), {"y": want})
        self.assertLessEqual(
            error_of(run(self.folder / "t5.onnx", inputs), {"y": want}), 2 * theirs
        )

    def test_minilm_runs_fused_operators(self):
        counts = operators(minilm(), "--dim", "batch_size=2,sequence_length=9")
        self.assertEqual([counts[op] for op in ["layer_norm", "gelu", "attention"]], [13, 6, 6])

    def test_minilm_split_along_its_sequence_moves_only_keys_and_values(self):
        dims = "batch_size=2,sequence_length=9"
        moves = plan(minilm(), "--dim", dims, "--auto-shard", "--mesh", "sp=3")["moves"]
        moved = [move["bytes"] for move in moves if move["bytes"] > 0]
        self.assertEqual(moved, [2 * 2 * (2 * 9 * 384 * 4)] * 6)

    def test_each_of_two_devices_holds_half_of_minilms_blocks(self):
        dims = "batch_size=2,sequence_length=9"
        self.check_split(minilm(), dims, 6, 2 * 9 * 384 * 4)
        embeddings = (30522 + 512 + 2) * 384 * 4

        def held(*options):
            positions = plan(minilm(), "--dim", dims, *options)["positions"]
            return max(position["param_bytes"] for position in positions) - embeddings

        share = held("--auto-shard", "--mesh", "tp=2") / held()
        print(f"on tp=2 a device holds {share:.1%} of the blocks' weights")
        self.assertLessEqual(share, 0.55)

    def test_an_imported_minilm_keeps_its_names_and_shards_and_takes_a_gradient(self):
        path = self.folder / "minilm.json"
        plait("import", minilm(), "-o", path, "--auto-shard", "--mesh", "dp=2,tp=2")
        graph = json.loads(path.read_text())
        self.assertEqual(graph["outputs"], ["last_hidden_state"])
        self.assertEqual(graph["inputs"][0]["placement"], {"dp": {"shard": 0}})

        model = AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2",
            add_pooling_layer=False,
            attn_implementation="eager",
        ).eval()
        inputs = bert_inputs(2, 11)
        seed = np.random.default_rng(1).normal(size=(2, 11, 384)).astype("f4")
        hidden = model(**{name: torch.from_numpy(x) for name, x in inputs.items()})[0]
        hidden.backward(torch.from_numpy(seed))
        want = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
        # The exporter transposed the matrices, and numbered them in the order of their use.
        matrices = [name for name, x in want.items() if x.ndim == 2 and "layer." in name]
        numbered = [p["name"] for p in graph["params"] if p["name"].startswith("onnx::MatMul")]
        for name, exported in zip(matrices, sorted(numbered), strict=True):
            want[exported] = want.pop(name).T

        outputs = [f"d.{name}" for name in want]
        graph["inputs"].append({"name": "seed", "dtype": "f32", "shape": seed.shape})
        of = {"of": graph["outputs"], "seed": ["seed"]}
        graph["nodes"].append({"op": "grad", **of, "wrt": list(want), "out": outputs})
        path.write_text(json.dumps({**graph, "outputs": outputs}))
        got = run(path, {**inputs, "seed": seed})
        largest = max(np.abs(x).max() for x in want.values())
        worst = max(
            np.abs(got[f"d.{name}"] - x).max() / max(1e-3 * np.abs(x).max(), 1e-6 * largest)
            for name, x in want.items()
        )
        print(f"{len(want)} gradients: the worst uses {worst:.1%} of its tolerance")
        self.assertLessEqual(worst, 1)


class VisionAndSpeech(ModelTest):
    """Each is a model from each of PyTorch's exporters, on one device and on dp=2."""

    def exported(self, models):
        for name, media in models.items():
            module = media.module()
            for exporter in ["dynamo", "legacy"]:
                path = self.folder / f"{name}-{exporter}.onnx"
                media.export(module, path, exporter == "dynamo")
                yield media, module, path

    def check_values(self, media, path, gpus=None):
        expect = reference(path)
        errors = []
        for inputs in map(media.inputs, media.sizes):
            want = expect(inputs)
            errors += [error_of(run(path, inputs, *mesh), want) for mesh in [[], TWO_WAYS]]
            if gpus:
                errors.append(error_of(run(path, inputs, *TWO_WAYS, gpus=gpus), want))
        print(f"{path.stem}: off by {np.max(errors):.1e} of the largest output")
        self.assertLessEqual(np.max(errors), TOLERANCE)

    def check_gradients(self, media, module, path, gpus):
        """Those of the input, and of each weight that the exporter at most transposed."""
        inputs = media.inputs(media.sizes[-1])
        [(name, x)] = [(name, torch.tensor(x, requires_grad=True)) for name, x in inputs.items()]
        y = module(x)[0]
        seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        module.zero_grad()
        y.backward(seed)

        file = path.with_suffix(".json")
        plait("import", path, "-o", file)
        want = {name: x.grad.numpy()}
        for key, stored in load_file(file.with_suffix(".safetensors")).items():
            for weight in (w for w in module.parameters() if w.grad is not None):
                for view in [np.asarray, np.transpose]:
                    if np.array_equal(stored, view(weight.numpy(force=True))):
                        want[key] = view(weight.grad.numpy())
        graph = json.loads(file.read_text())
        result = graph["outputs"][0]
        of = [result if isinstance(result, str) else result["var"]]
        graph["inputs"].append({"name": "seed", "dtype": "f32", "shape": ["batch", *y.shape[1:]]})
        graph["outputs"] = out = [f"d.{key}" for key in want]
        graph["nodes"].append(
            {"op": "grad", "of": of, "seed": ["seed"], "wrt": [*want], "out": out}
        )
        file.write_text(json.dumps(graph))

        # Some gradients, such as that of the keys' bias, are 0 but for rounding.
        floor = 1e-3 * max(np.abs(x).max() for x in want.values())
        errors = []
        for where in {None, gpus}:
            got = run(file, inputs | {"seed": seed.numpy()}, *TWO_WAYS, gpus=where)
            errors += [
                np.abs(got[f"d.{key}"] - x).max() / max(np.abs(x).max(), floor)
                for key, x in want.items()
            ]
        print(f"{path.stem}: {len(want)} gradients are off by {np.max(errors):.1e}")
        self.assertLessEqual(np.max(errors), TOLERANCE)

    def test_small_models_and_their_gradients_match(self):
        gpus = "cuda:0,cuda:1" if EMULATED.exists() else None
        for media, module, path in self.exported(exports.SMALL_MEDIA):
            with self.subTest(path.stem):
                self.check_values(media, path, gpus)
                self.check_gradients(media, module, path, gpus)

    @unittest.skipUnless(os.getenv("PLAIT_LARGE_MODELS"), "they take gigabytes and minutes")
    def test_published_models_match(self):
        for media, _, path in self.exported(exports.PUBLISHED_MEDIA):
            with self.subTest(path.stem):
                self.check_values(media, path)
