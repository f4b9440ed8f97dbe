"""Steps, batches, logs and checkpoints on the command line."""

import json
import os
import random
import subprocess
import time
import unittest
from pathlib import Path

import numpy as np
from cli_test import NO_GPUS, PLAIT, InAFolder
from program import SANITIZED
from safetensors.numpy import load_file, save_file

ROWS = {"dp": {"shard": 0}}
RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(10, 300)).astype("f4"), RANDOM.normal(size=(300, 200)).astype("f4") / 17
LABELS = RANDOM.integers(0, 200, 10)
CLASSIFIER = {
    "mesh": [{"name": "dp", "size": 2}],
    "weights": "weights.safetensors",
    "inputs": [
        {"name": "x", "dtype": "f32", "shape": ["batch", 300], "placement": ROWS},
        {"name": "labels", "dtype": "i64", "shape": ["batch"], "placement": ROWS},
    ],
    "params": [{"name": "w", "dtype": "f32", "shape": [300, 200]}],
    "nodes": [
        {"op": "matmul", "in": ["x", "w"], "out": ["logits"]},
        {"op": "cross_entropy", "in": ["logits", "labels"], "out": ["loss"]},
    ],
    "outputs": ["loss", "logits"],
}
TRAIN = ["run", "graph.json", "-i", "data.safetensors", "--batch", "4"]


def loss_and_gradient(w, rows):
    logits = X[rows].astype("f8") @ w
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    right = np.eye(200)[LABELS[rows]]
    return -np.log(shares[right == 1]).mean(), X[rows].T @ (shares - right) / len(right)


class WithAClassifier(InAFolder):
    def setUp(self):
        super().setUp()
        save_file({"x": X, "labels": LABELS}, self.folder / "data.safetensors")
        save_file({"w": W, "unused": LABELS}, self.folder / "weights.safetensors")
        self.graph(**CLASSIFIER)

    def optimise(self, op, **attributes):
        node = {"op": op, "in": ["loss", "w"], "out": ["norm"], **attributes}
        self.graph(**{**CLASSIFIER, "nodes": [*CLASSIFIER["nodes"], node]})

    def read(self, name):
        return (self.folder / name).read_bytes()

    def losses(self):
        return np.genfromtxt(self.folder / "log.csv", delimiter=",", names=True)["loss"]


class Steps(WithAClassifier):
    def test_without_updates_the_batches_are_joined_and_their_losses_logged(self):
        self.assertIn("add --log", self.plait(*TRAIN, status=2).stderr)
        self.plait(*TRAIN, "-o", "out.safetensors", "--log", "log.csv")
        got = load_file(self.folder / "out.safetensors")
        self.assertEqual(list(got), ["logits"])
        np.testing.assert_allclose(got["logits"], X @ W, atol=1e-5)
        want = [loss_and_gradient(W, slice(i, i + 4))[0] for i in [0, 4, 8]]
        np.testing.assert_allclose(self.losses(), want, 1e-5)

    def test_training_walks_round_the_rows_and_logs_each_loss(self):
        self.optimise("sgd", lr=0.01, momentum=0.5)
        files = ["--log", "log.csv", "--save", "all.st", "--export", "new.st"]
        self.plait(*TRAIN, "--steps", "5", *files)
        w, momentum, losses = W.astype("f8"), 0, []
        for first in [0, 4, 8, 0, 4]:
            loss, gradient = loss_and_gradient(w, slice(first, first + 4))
            momentum = 0.5 * momentum + gradient
            w, losses = w - 0.01 * momentum, [*losses, loss]
        np.testing.assert_allclose(self.losses(), losses, 1e-5)
        saved = load_file(self.folder / "all.st")
        np.testing.assert_allclose(saved["w"], w, atol=1e-6)
        np.testing.assert_allclose(saved["optimiser.w.momentum"], momentum, atol=1e-5)
        np.testing.assert_array_equal(saved["unused"], LABELS)
        self.assertEqual(set(load_file(self.folder / "new.st")), {"w", "unused"})

    def test_micro_batches_and_full_sharding_take_the_steps_of_the_whole_batch(self):
        self.optimise("sgd", lr=0.01)
        options = ["--micro-batch", "3", "--fully-shard"]
        self.plait(*TRAIN, *options, "--steps", "3", "--save", "all.st")
        w = W.astype("f8")
        for first in [0, 4, 8]:
            w = w - 0.01 * loss_and_gradient(w, slice(first, first + 4))[1]
        np.testing.assert_allclose(load_file(self.folder / "all.st")["w"], w, atol=1e-6)
        job = ["graph.json", "-i", "data.safetensors", *options]
        self.assertIn("0 failed", self.plait("check", *job).stdout)
        plan = self.plait("plan", *job).stdout
        self.assertIn("for each of 4 micro-batches", plan)
        self.assertRegex(plan, r"gradients in workspace\n0-1 .* 117.2 KiB\n")

    def test_updates_of_a_graph_file_are_applied_at_each_step(self):
        self.graph(
            params=[{"name": "p", "dtype": "f32", "shape": [2], "value": [1, 3], "key": "k"}],
            nodes=[{"op": "add", "in": ["p", "p"], "out": ["twice"]}],
            outputs=["twice"],
            updates={"p": "twice"},
        )
        self.plait("run", "graph.json", "--steps", "4", "--save", "p.safetensors")
        self.assertEqual(load_file(self.folder / "p.safetensors")["k"].tolist(), [16, 48])

    def test_killed_at_any_moment_it_ends_where_an_unbroken_run_does(self):
        self.optimise("adamw", lr=1e-3, clip_norm=1, state_placement=ROWS)
        steps = [*TRAIN, "--steps", "400", "--threads", "2"]
        self.plait(*steps, "--save", "whole.st", "--log", "whole.csv")
        # It saves at every step, which is most of its time.
        saving = ["--save", "ck.st", "--save-every", "1", "--resume", "ck.st"]
        command = [*steps, *saving, "--log", "log.csv"]
        log = self.folder / "log.csv"
        for rows in range(10, 300, 30):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen([PLAIT, *command], cwd=self.folder, env=NO_GPUS, **quiet) as run:
                while run.poll() is None and (
                    not log.exists() or self.read(log).count(b"\n") < rows
                ):
                    time.sleep(0.001)
                time.sleep(random.random() / 500)
                run.kill()
        self.assertIn("resuming after step", self.plait(*command).stderr)
        self.assertEqual(self.read("ck.st"), self.read("whole.st"))
        self.assertEqual(self.read("log.csv"), self.read("whole.csv"))

    def test_a_checkpoint_goes_on_on_another_mesh(self):
        self.optimise("sgd", lr=0.01, momentum=0.9, state_placement=ROWS)
        self.plait(*TRAIN, "--steps", "7", "--save", "whole.st")
        self.plait(*TRAIN, "--steps", "2", "--save", "two.st")
        (self.folder / "weights.safetensors").unlink()
        mesh = ["--mesh", "dp=3,tp=2", "--shard", "w=tp:1"]
        self.plait(*TRAIN, "--steps", "7", "--resume", "two.st", "--save", "seven.st", *mesh)
        got = load_file(self.folder / "seven.st")
        for name, want in load_file(self.folder / "whole.st").items():
            np.testing.assert_allclose(got[name], want, atol=1e-5)

    def test_mistakes_are_named_and_lose_nothing(self):
        self.optimise("sgd", lr=0.01, momentum=0.9)
        self.plait(*TRAIN, "--save", "ck.st")
        before = self.read("ck.st")
        save_file({"x": X, "labels": LABELS[:9]}, self.folder / "short.st")
        (self.folder / "other.csv").write_text("step,accuracy\n1,0.5\n")
        os.mkfifo(self.folder / "pipe")
        resumed = [*TRAIN, "--resume", "ck.st", "--steps", "4"]
        for arguments, words in [
            ([*resumed, "--log", "other.csv"], "other columns than this run's, step,loss"),
            ([*resumed, "--export", "./ck.st"], "--resume and --export both name"),
            ([*TRAIN, "--log", "data.safetensors"], "-i and --log both name"),
            ([*TRAIN, "-o", "weights.safetensors"], "the weights and -o both name"),
            ([*TRAIN, "--export", "pipe"], "not a regular file"),
            ([*TRAIN, "--resume", "ck.st", "--steps", "2"], "3 of 2 done"),
            ([*TRAIN, "--resume", "none.st"], "none.st: cannot open"),
            ([*TRAIN, "--resume", "weights.safetensors"], 'tensor "optimiser.w.steps"'),
            ([*TRAIN, "--log", "ck.st"], "--save and --log both name"),
            ([*TRAIN[:3], "short.st", "--batch", "4"], "labels has 9 rows, but x has 10"),
        ]:
            done = self.plait(*arguments, "--save", "ck.st", "--overwrite", status=2)
            self.assertIn(words, done.stderr)
        self.assertEqual(self.read("ck.st"), before)
        self.assertEqual(self.read("other.csv"), b"step,accuracy\n1,0.5\n")

    def test_a_bad_label_ends_in_a_checkpoint_of_the_steps_before(self):
        self.optimise("sgd", lr=0.01, momentum=0.9)
        save_file({"x": X, "labels": LABELS + 900 * (np.arange(10) == 9)}, self.folder / "bad.st")
        for mesh in ["dp=1", "dp=2"]:
            options = ["--mesh", mesh, "--overwrite", "--save"]
            self.plait(*TRAIN, "--steps", "2", *options, "two.st")
            done = self.plait(*TRAIN[:3], "bad.st", *TRAIN[4:], *options, "ck.st", status=2)
            self.assertRegex(done.stderr, r"step 3: loss \(cross_entropy.*rows 8 to 9; ck.st holds")
            self.assertEqual(self.read("ck.st"), self.read("two.st"))

    def test_a_command_that_has_ended_can_be_repeated_and_may_log_to_a_pipe(self):
        self.optimise("sgd", lr=0.01)
        command = [*TRAIN, "--save", "ck.st", "--resume", "ck.st", "-o", "out.safetensors"]
        self.plait(*command, "--steps", "1")
        self.assertIn("step,loss\n2,", self.plait(*command, "--log", "/dev/stdout").stdout)
        before = self.read("out.safetensors")
        self.assertIn("out.safetensors is not written", self.plait(*command).stderr)
        self.assertEqual(self.read("out.safetensors"), before)

    def test_an_input_of_fixed_rows_does_not_keep_the_others_from_being_walked(self):
        labels = {"name": "labels", "dtype": "i64", "shape": [5]}
        self.graph(**{**CLASSIFIER, "inputs": [labels, CLASSIFIER["inputs"][0]]})
        self.plait(*TRAIN[:-1], "5", "--log", "log.csv")
        want = [loss_and_gradient(W, slice(i, i + 5))[0] for i in [0, 5]]
        np.testing.assert_allclose(self.losses(), want, 1e-5)

    def test_files_of_format_version_1_go_on_as_an_unbroken_run_does(self):
        stored = Path(__file__).parents[1] / "stored"
        command = ["run", stored / "graph-1.json", "--steps", "8", "--log"]
        self.plait(*command, "whole.csv")
        self.plait(*command, "rest.csv", "--resume", stored / "checkpoint-1.safetensors")
        whole, rest = (
            np.loadtxt(self.folder / name, delimiter=",", skiprows=1)
            for name in ["whole.csv", "rest.csv"]
        )
        self.assertEqual(whole[0, 1], 3.5**2 + 1.5**2 + 6.25**2 + 0.25**2)
        np.testing.assert_allclose(rest, whole[3:], 1e-6)

    def test_a_checkpoint_of_a_later_format_is_refused(self):
        save_file({"w": W}, self.folder / "later.st", {"plait.checkpoint": "2"})
        done = self.plait(*TRAIN, "--resume", "later.st", status=2)
        self.assertIn("later.st: the checkpoint is of format version 2", done.stderr)

    def test_weights_that_could_not_be_saved_again_are_refused_before_any_step(self):
        weights = self.folder / "weights.safetensors"
        weights.write_bytes(weights.read_bytes().replace(b'"I64"', b'"C64"'))
        self.plait(*TRAIN[:4])
        done = self.plait(*TRAIN, "--save", "ck.st", "--log", "log.csv", status=2)
        self.assertIn('unused: Plait cannot read the dtype "C64"', done.stderr)
        self.assertFalse((self.folder / "log.csv").exists())

    @unittest.skipIf(SANITIZED, "the examples are not built with a sanitizer")
    def test_recomputing_its_blocks_cuts_minilms_workspace_threefold(self):
        path = self.folder / "train.json"
        subprocess.run([PLAIT.parent / "examples/example-minilm", path, "train"], check=True)
        graph = json.loads(path.read_text())
        dims = ["--dim", "batch=64,word.seq=128,definition.seq=128", "--threads", "2"]

        def workspace(**fields):
            self.graph(**{**graph, **fields})
            return json.loads(self.plait("plan", "graph.json", "--json", *dims).stdout)[
                "workspace_bytes"
            ]

        self.assertLessEqual(3 * workspace(), workspace(recompute=[]))
