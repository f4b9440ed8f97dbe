"""Schedules, bounds, shuffling and validation on the command line."""

import math

import numpy as np
from cli_test import InAFolder
from safetensors.numpy import load_file, save_file
from training_test import CLASSIFIER, LABELS, TRAIN, W, WithAClassifier, X, loss_and_gradient

# The gradient of w is -1, so each step of plain SGD raises it by the rate.
RISING = {
    "params": [{"name": name, "dtype": "f32", "shape": [], "value": 0} for name in "wu"],
    "nodes": [
        {"op": "add", "in": ["w", "u"], "out": ["both"]},
        {"op": "neg", "in": ["both"], "out": ["loss"]},
    ],
    "outputs": ["w", "u"],
}


def log_of(test, name="log.csv"):
    return np.genfromtxt(test.folder / name, delimiter=",", names=True)


class Rates(InAFolder):
    def rise(self, status=0, **attributes):
        node = {"op": "sgd", "in": ["loss", "w", "u"], "out": ["norm"], "lr": 1, **attributes}
        self.graph(**{**RISING, "nodes": [*RISING["nodes"], node]})
        return self.plait("run", "graph.json", "--steps", "13", "--log", "log.csv", status=status)

    def test_a_cosine_schedule_follows_the_warm_up(self):
        self.rise(schedule="cosine", warmup_steps=2, total_steps=10)
        cosine = [(1 + math.cos(math.pi * i / 8)) / 2 for i in range(8)]
        np.testing.assert_allclose(np.diff(log_of(self)["w"]), [0.5, 1, *cosine, 0, 0], atol=1e-6)

    def test_a_bound_holds_only_the_param_that_it_names(self):
        self.rise(bounds={"w": ["-inf", 2.5]})
        self.assertEqual(log_of(self)["w"].tolist(), [0, 1, 2, *[2.5] * 10])
        self.assertEqual(log_of(self)["u"].tolist(), list(range(13)))

    def test_mistakes_are_named(self):
        for attributes, words in [
            ({"schedule": "cosine"}, "needs total_steps"),
            ({"bounds": {"x": [0, 1]}}, 'trained param "x"'),
            ({"bounds": {"w": [1, 0]}}, "w: expected [low, high], not [1, 0]"),
            ({"bounds": {"w": [1]}}, "w: expected [low, high], not [1]"),
        ]:
            self.assertIn(words, self.rise(status=2, **attributes).stderr)


class Shuffling(InAFolder):
    """A row is 2 to the power of its number, so the sum of a batch tells its rows."""

    ROWS = 22

    def setUp(self):
        super().setUp()
        self.rows = 2.0 ** np.arange(self.ROWS, dtype="f4")
        save_file({"x": self.rows}, self.folder / "rows.safetensors")
        self.graph(
            inputs=[{"name": "x", "dtype": "f32", "shape": ["n"]}],
            params=[{"name": "w", "dtype": "f32", "shape": [], "value": 0}],
            nodes=[
                {"op": "sum", "in": ["x"], "out": ["total"]},
                {"op": "add", "in": ["w", "total"], "out": ["next"]},
            ],
            outputs=["total"],
            updates={"w": "next"},
        )

    def train(self, steps, *options, data="rows.safetensors", status=0):
        command = ["run", "graph.json", "-i", data, "--batch", "5", "--log", "log.csv"]
        return self.plait(*command, "--steps", str(steps), *options, status=status)

    def epochs(self):
        epochs = log_of(self)["total"].reshape(-1, 5)
        self.assertEqual(set(epochs.sum(1)), {2**self.ROWS - 1})
        return [tuple(epoch) for epoch in epochs]

    def test_each_epoch_has_every_row_once_in_an_order_of_its_own(self):
        self.train(15, "--shuffle", "0")
        first = self.epochs()
        self.train(15, "--shuffle", "1")
        self.assertEqual(len({*first, *self.epochs()}), 6)
        np.savez(self.folder / "rows.npz", x=self.rows)
        self.train(15, "--shuffle", "0", data="rows.npz")
        self.assertEqual(self.epochs(), first)

    def test_a_resumed_epoch_ends_in_its_order_and_the_next_follows_the_option(self):
        self.train(15, "--shuffle", "7")
        shuffled = self.epochs()
        self.train(5)
        [plain] = self.epochs()
        for option, last in [(["--shuffle", "7"], shuffled[2]), ([], plain)]:
            self.train(7, "--shuffle", "7", "--save", "ck.st", "--overwrite")
            done = self.train(15, "--resume", "ck.st", *option)
            self.assertEqual(self.epochs(), [*shuffled[:2], last])
            self.assertEqual("the order changes when the epoch ends" in done.stderr, not option)

    def test_a_nan_is_named_by_its_row_in_the_file(self):
        self.rows[17] = np.nan
        save_file({"x": self.rows}, self.folder / "rows.safetensors")
        self.assertIn("a NaN in row 17", self.train(5, "--shuffle", "3", status=1).stderr)


class Validation(WithAClassifier):
    HELD_OUT = slice(3, 10)

    def setUp(self):
        super().setUp()
        held_out = {"x": X[self.HELD_OUT], "labels": LABELS[self.HELD_OUT]}
        save_file(held_out, self.folder / "held_out.st")
        product, loss = CLASSIFIER["nodes"]
        nodes = [
            {"op": "dropout", "in": ["x"], "out": ["dropped"], "rate": 0.5},
            {**product, "in": ["dropped", "w"]},
            loss,
            {"op": "sgd", "in": ["loss", "w"], "out": ["norm"], "lr": 0.01},
        ]
        self.graph(**{**CLASSIFIER, "nodes": nodes, "outputs": ["loss", "norm"]})
        self.command = [*TRAIN, "--validate", "held_out.st", "--validate-every", "3"]

    def test_scores_are_means_over_rows_without_dropout_and_change_no_step(self):
        done = self.plait(*self.command, "--steps", "7", "--log", "log.csv", "--save", "ck.st")
        log = log_of(self)
        self.assertEqual(log.dtype.names, ("step", "loss", "norm", "val_loss"))
        scored = log[~np.isnan(log["val_loss"])]
        self.assertEqual(scored["step"].tolist(), [0, 3, 6, 7])
        ends = [W, load_file(self.folder / "ck.st")["w"]]
        want = [loss_and_gradient(w, self.HELD_OUT)[0] for w in ends]
        np.testing.assert_allclose(scored["val_loss"][[0, -1]], want, 1e-5)
        self.assertIn(f"step 0: val_loss {want[0]:.6g}"[:-2], done.stderr)
        self.plait(*TRAIN, "--steps", "7", "--save", "plain.st")
        self.assertEqual(self.read("plain.st"), self.read("ck.st"))

    def test_a_run_in_parts_logs_and_saves_what_an_unbroken_one_does(self):
        command = [*self.command, "--shuffle", "5", "--precision", "f16", "--steps"]
        self.plait(*command, "8", "--log", "whole.csv", "--save", "whole.st")
        for steps in "2388":
            self.plait(*command, steps, "--log", "log.csv", "--save", "ck.st", "--resume", "ck.st")
        self.assertEqual(self.read("log.csv"), self.read("whole.csv"))
        self.assertEqual(self.read("ck.st"), self.read("whole.st"))

    def test_mistakes_are_named_before_any_step(self):
        save_file({"x": X}, self.folder / "part.st")
        save_file({"x": X[:, :9].copy(), "labels": LABELS}, self.folder / "narrow.st")
        save_file({"x": X, "labels": LABELS + 900 * (np.arange(10) == 9)}, self.folder / "bad.st")
        for name, log, words in [
            ("part.st", "log.csv", "labels (input): --validate does not feed it"),
            ("narrow.st", "log.csv", "--validate: "),
            ("bad.st", "log.csv", "--validate, rows 8 to 9: loss (cross_entropy"),
            ("held_out.st", "held_out.st", "both name held_out.st"),
        ]:
            done = self.plait(*TRAIN, "--validate", name, "--log", log, status=2)
            self.assertIn(words, done.stderr)
        self.assertFalse((self.folder / "log.csv").exists())
