"""Fine-tuning the published MiniLM writes the same checkpoint on every mesh."""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
from mpi_test import LOOPBACK, MPIRUN, PLAIT_MPI
from onnx_support import ROOT
from program import PLAIT
from safetensors.numpy import save_file

sys.path.insert(0, str(ROOT / "examples/minilm"))
import prepare  # noqa: E402

STEPS, BATCH, LENGTH = 50, 13, 32
THREE_PROCESSES = (*MPIRUN, *LOOPBACK, "-n", "3", *PLAIT_MPI)


def with_dropout():
    """The example's encoder, which drops out after each norm."""
    graph = json.loads((ROOT / "examples/minilm/graph.json").read_text())
    nodes = []
    for node in graph["nodes"]:
        nodes.append(node)
        if node["op"] == "layer_norm":
            kept, node["out"] = node["out"], [node["out"][0] + ".all"]
            nodes.append({"op": "dropout", "in": node["out"], "out": kept, "rate": 0.1})
    return {**graph, "nodes": nodes, "weights": str(prepare.fetch_weights())}


def two_views():
    """As in SimCSE, the two views of a sentence differ only by their masks of dropout."""
    rows = {"dtype": "i64", "shape": ["batch", "seq"], "placement": {"dp": {"shard": 0}}}
    tower = {"op": "model", "name": "text", "file": "encoder.json", "in": ["ids", "mask"]}
    adamw = {"op": "adamw", "in": ["loss", "scale"], "params": ["text.*"], "out": ["norm"]}
    return {
        "plait": 1,
        "mesh": [{"name": "dp", "size": 1}, {"name": "tp", "size": 1}],
        "inputs": [{"name": name, **rows} for name in ["ids", "mask"]],
        "params": [{"name": "scale", "dtype": "f32", "shape": [], "value": 10}],
        "nodes": [
            {**tower, "out": ["a"]},
            {**tower, "out": ["b"]},
            {"op": "sub", "in": ["a", "b"], "out": ["gaps"]},
            {"op": "max", "in": ["gaps"], "out": ["gap"]},
            {"op": "clip_loss", "in": ["a", "b", "scale"], "out": ["loss"]},
            {**adamw, "lr": 3e-5, "clip_norm": 0.5},
        ],
        "outputs": ["loss", "norm", "gap"],
    }


class FineTuning(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (cls.folder / "encoder.json").write_text(json.dumps(with_dropout()))
        (cls.folder / "train.json").write_text(json.dumps(two_views()))
        random = np.random.default_rng(0)
        ids = random.integers(1000, 3000, (STEPS * BATCH, LENGTH))
        mask = np.arange(LENGTH) < random.integers(3, LENGTH + 1, (len(ids), 1))
        save_file({"ids": ids, "mask": mask.astype("i8")}, cls.folder / "text.safetensors")
        cls.want = cls.train("--overwrite --log log.csv")

    @classmethod
    def train(cls, options, program=(PLAIT,)):
        """Returns the checkpoint's digest."""
        common = f"run train.json -i text.safetensors --batch {BATCH} --shuffle 1 --devices cpu"
        command = f"{common} --reproducible --save saved.safetensors {options}".split()
        subprocess.run([*program, *command], cwd=cls.folder, check=True, stdout=subprocess.DEVNULL)
        with (cls.folder / "saved.safetensors").open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def test_each_use_of_a_model_drops_out_other_elements(self):
        log = np.genfromtxt(self.folder / "log.csv", delimiter=",", names=True)
        self.assertEqual(len(log), STEPS)
        self.assertGreater(log["gap"].min(), 0.01)

    def test_meshes_write_the_same_bytes(self):
        for mesh in ["dp=3", "dp=2,tp=2"]:
            self.assertEqual(self.train(f"--overwrite --mesh {mesh}"), self.want, mesh)

    @unittest.skipUnless(shutil.which("mpirun"), "it needs MPI")
    def test_three_processes_write_them_too(self):
        options = "--overwrite --mesh dp=3 --threads 1"
        self.assertEqual(self.train(options, THREE_PROCESSES), self.want)

    def test_so_does_a_run_that_resumes_on_another_mesh(self):
        self.assertNotEqual(self.train("--overwrite --mesh tp=3 --steps 45"), self.want)
        options = "--resume saved.safetensors --mesh dp=2 --fully-shard --micro-batch 5"
        self.assertEqual(self.train(options), self.want)
