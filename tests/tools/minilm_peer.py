"""Compares MiniLM, with its published weights, against PyTorch: run, and served to tritonclient.

usage: tools/dev test-peers minilm
"""

import copy
import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
import tritonclient.http as triton
from mpi_test import LOOPBACK, MPIRUN, PLAIT_MPI
from safetensors.numpy import load_file, save_file
from transformers import AutoModel

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "examples/minilm"))
import prepare  # noqa: E402

GRAPH = json.loads((ROOT / "examples/minilm/graph.json").read_text())
MESHES = ["dp=1,tp=1", "dp=2,tp=1", "dp=1,tp=2", "dp=2,tp=5"]
SCALE = 20.0
QUESTIONS = [
    "How do bees find their way home?",
    "Why is the sky blue during the day and red at sunset, but black at night?",
    "Define entropy.",
    "What should I plant in a shady garden?",
    "Où est la gare, s'il vous plaît ?",
]
ANSWERS = [
    "They steer by the sun and remember landmarks along the route.",
    "Air scatters short wavelengths most.",
    "It measures how many microscopic states are consistent with what we can observe of a system.",
    "Ferns and hostas do well without much light.",
    "Take the second street on the left.",
]


def embed(model, inputs):
    tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
    mask = tensors["attention_mask"].unsqueeze(-1)
    tokens = model(**tensors).last_hidden_state
    return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1))


def run(graph, inputs, mesh, plait=(ROOT / "build/plait",)):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "graph.json").write_text(json.dumps(graph))
        save_file(inputs, f"{scratch}/in.safetensors")
        options = f"run graph.json -i in.safetensors -o out.safetensors --mesh {mesh}".split()
        command = [*plait, *options, "--weights", prepare.fetch_weights()]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        return load_file(f"{scratch}/out.safetensors")


def two_towers():
    """The graph applied to two batches, with clip_loss and every weight's gradient."""
    weights = [param["name"] for param in GRAPH["params"]]
    graph = {**copy.deepcopy(GRAPH), "inputs": [], "nodes": [], "dims": {}}
    for side in "ab":

        def rename(names, side=side):
            return [name if name in weights else f"{side}.{name}" for name in names]

        own = json.loads(json.dumps(GRAPH).replace('"seq"', f'"{side}.seq"'))
        graph["inputs"] += [{**i, "name": f"{side}.{i['name']}"} for i in own["inputs"]]
        for node in own["nodes"]:
            names = {"in": rename(node.get("in", [])), "out": rename(node["out"])}
            graph["nodes"].append({**node, **names})
    gradients = [f"d.{name}" for name in weights]
    graph["nodes"] += [
        {"op": "constant", "value": SCALE, "out": ["scale"]},
        {"op": "clip_loss", "in": ["a.embedding", "b.embedding", "scale"], "out": ["loss"]},
        {"op": "grad", "of": ["loss"], "wrt": weights, "out": gradients},
    ]
    return {**graph, "outputs": ["loss", *gradients]}


class MiniLm(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.model = AutoModel.from_pretrained(prepare.MODEL, add_pooling_layer=False).eval()

    def test_embeddings_of_padded_sentences_match(self):
        inputs = prepare.tokenise(QUESTIONS + ANSWERS[:2])
        self.assertEqual(inputs["attention_mask"].min(), 0)
        want = embed(self.model, inputs).detach().numpy()
        for mesh in MESHES:
            error = np.abs(run(GRAPH, inputs, mesh)["embedding"] - want).max()
            print(f"embeddings on {mesh}: off by {error:.2g}")
            self.assertLessEqual(error, 1e-5)

    def test_two_processes_give_what_one_does(self):
        inputs = prepare.tokenise(QUESTIONS)
        together = [*MPIRUN, *LOOPBACK, "-n", "2", *PLAIT_MPI]
        want = run(GRAPH, inputs, "tp=2")["embedding"]
        got = run(GRAPH, inputs, "tp=2", together)["embedding"]
        print(f"two processes: off by {np.abs(got - want).max():.2g}")
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-6)

    def test_tritonclient_gets_the_embeddings_from_the_server(self):
        graph, weights = ROOT / "examples/minilm/graph.json", prepare.fetch_weights()
        options = ["--name", "minilm", "--port", "0", "--mesh", "dp=2,tp=2", "--weights", weights]
        command = [ROOT / "build/plait", "serve", graph, *options]
        server = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.addCleanup(server.terminate)
        address = next(line for line in server.stderr if "http://" in line).split("//")[1].strip()
        client = self.enterContext(triton.InferenceServerClient(address))
        self.assertTrue(client.is_server_ready() and client.is_model_ready("minilm", "1"))
        self.assertEqual(
            client.get_model_metadata("minilm")["outputs"],
            [{"name": "embedding", "datatype": "FP32", "shape": [-1, 384]}],
        )

        for sentences, binary in [(QUESTIONS, True), (ANSWERS[:3], False)]:
            tokens = prepare.tokenise(sentences)
            inputs = [
                triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x, binary)
                for name, x in tokens.items()
            ]
            want = embed(self.model, tokens).detach().numpy()
            for outputs in [None, [triton.InferRequestedOutput("embedding", binary)]]:
                got = client.infer("minilm", inputs, outputs=outputs).as_numpy("embedding")
                error = np.abs(got - want).max()
                print(f"served embeddings, {binary=}: off by {error:.2g}")
                self.assertLessEqual(error, 1e-5)
        with self.assertRaisesRegex(triton.InferenceServerException, "attention_mask.*not fed"):
            client.infer("minilm", inputs[:1])

        self.assertEqual(
            client.get_model_config("minilm")["output"],
            [{"name": "embedding", "data_type": "TYPE_FP32", "dims": [-1, 384]}],
        )
        for name in ["minilm", ""]:
            (statistics,) = client.get_inference_statistics(name)["model_stats"]
            self.assertEqual(statistics["inference_count"], 4)
        (entry,) = client.get_model_repository_index()
        self.assertEqual((entry["name"], entry["state"]), ("minilm", "READY"))

    def test_gradients_of_the_contrastive_loss_match(self):
        sides = {"a": prepare.tokenise(QUESTIONS), "b": prepare.tokenise(ANSWERS)}
        logits = SCALE * embed(self.model, sides["a"]) @ embed(self.model, sides["b"]).T
        pairs = torch.arange(len(QUESTIONS))
        loss = sum(torch.nn.functional.cross_entropy(x, pairs) for x in (logits, logits.T)) / 2
        loss.backward()
        want = {name: weight.grad.numpy() for name, weight in self.model.named_parameters()}
        largest = max(np.abs(gradient).max() for gradient in want.values())

        inputs = {f"{side}.{name}": x for side, own in sides.items() for name, x in own.items()}
        for mesh in MESHES:
            got = run(two_towers(), inputs, mesh)
            self.assertAlmostEqual(float(got["loss"]), loss.item(), delta=1e-5)
            worst = max(
                np.abs(got[f"d.{name}"] - gradient).max()
                / max(1e-3 * np.abs(gradient).max(), 1e-6 * largest)
                for name, gradient in want.items()
            )
            print(f"{len(want)} gradients on {mesh}: the worst uses {worst:.1%} of its tolerance")
            self.assertLessEqual(worst, 1)
