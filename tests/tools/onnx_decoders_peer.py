"""Decoders as Optimum and onnxruntime-genai export them. The first run has to make them."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx_support import ROOT, ModelTest, error_of, operators, reference, run

MODELS = Path(subprocess.check_output([ROOT / "tools/dev", "models"], text=True).strip())
MESHES = [[], ["--auto-shard", "--mesh", "tp=3"], ["--auto-shard", "--mesh", "dp=2"]]


def inputs_of(model, tokens, mask, outputs, head_size):
    """The inputs of the step after the one that gave `outputs`, or of the first step."""
    inputs = {"input_ids": tokens, "attention_mask": mask}
    for declared in onnx.load(model, load_external_data=False).graph.input:
        if declared.name == "position_ids":
            inputs[declared.name] = np.cumsum(mask, 1)[:, -tokens.shape[1] :] - 1
        elif declared.name.startswith("past"):
            present = declared.name.replace("past_key_values", "present")
            inputs[declared.name] = outputs.get(present, np.zeros((2, 3, 0, head_size), "f4"))
    return inputs


class Decoders(ModelTest):
    def compare(self, name, head_size, tolerance, meshes):
        model = MODELS / name / "model.onnx"
        expect, random = reference(model), np.random.default_rng(0)
        want, errors = {}, []
        for fresh, total in [(9, 9), (1, 10), (1, 11)]:
            tokens = random.integers(0, 320, (2, fresh))
            inputs = inputs_of(model, tokens, np.ones((2, total), "i8"), want, head_size)
            want = expect(inputs)
            errors += [error_of(run(model, inputs, *mesh), want) for mesh in meshes]
        print(f"{model.parent.name}: off by {max(errors):.1e} of the largest output")
        self.assertLessEqual(max(errors), tolerance)

    def test_f32_exports_match(self):
        for exporter in ["optimum", "genai"]:
            self.compare(f"tiny-{exporter}", 16, 2e-4, MESHES)
            self.compare(f"smollm2-{exporter}", 64, 2e-4, MESHES[:1])

    def test_int4_exports_match_where_no_activation_is_rounded(self):
        for name, head_size in [("tiny", 16), ("smollm2", 64)]:
            model = onnx.load(MODELS / f"{name}-genai-int4/model.onnx")
            for attribute in (x for node in model.graph.node for x in node.attribute):
                if attribute.name == "accuracy_level":
                    attribute.i = 0
            folder = self.folder / f"{name}-genai-int4-unrounded"
            folder.mkdir()
            onnx.save(model, folder / "model.onnx")
            self.compare(folder, head_size, 2e-4, MESHES)

    def test_int4_exports_stay_packed_and_near_onnx_runtime(self):
        # Both sides round activations to int8, and one that falls differently spreads.
        self.compare("tiny-genai-int4", 16, 0.05, MESHES)
        self.compare("smollm2-genai-int4", 64, 0.1, MESHES[:1])
        dims = "batch_size=1,sequence_length=2,past_sequence_length=1,total_sequence_length=3"
        counts = operators(MODELS / "smollm2-genai-int4/model.onnx", "--dim", dims)
        self.assertEqual([counts[op] for op in ["quantized_matmul", "matmul"]], [151, 0])
