"""Graphs that are built in Python mean what the same NumPy code does."""

import inspect
import itertools
import re
import subprocess
import tempfile
import unittest
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import plait
from numpy.testing import assert_allclose, assert_array_equal
from program import PLAIT
from safetensors.numpy import load_file, save_file

X = np.arange(24, dtype=np.float32).reshape(4, 2, 3) - 7


def evaluate(function, x=X, shape=None):
    graph = plait.Graph()
    results = function(graph.input("x", x.dtype, x.shape if shape is None else shape))
    for i, result in enumerate(results):
        graph.output(str(i), result)
    return list(plait.Session(graph).run({"x": x}).values())


class Models(unittest.TestCase):
    def test_a_model_is_trained_by_pattern_and_exported_like_its_checkpoint(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        weight = np.arange(6, dtype=np.float32).reshape(2, 3)
        part = plait.Graph()
        product = part.input("x", "f32", ["n", 3]) @ part.param("w", "f32", [3, 2], value=weight.T)
        part.output("y", product * part.param("gain", "f32", [], value=1))
        part.save(folder / "part.json")
        save_file({"fc.weight": weight}, folder / "original.safetensors")

        graph = plait.Graph()
        x = graph.input("x", "f32", [1, 3])
        [y] = plait.model(folder / "part.json", [x], "tuned")
        [z] = plait.model(part, x, "frozen")
        self.assertRaisesRegex(ValueError, "takes .x.", plait.model, part, [x, x], "other")
        self.assertRaisesRegex(ValueError, "told apart", plait.model, part, x, "tuned.head")
        graph.output("norm", plait.sgd(plait.sum(y + z), [graph["tuned.w"], "tuned.*"], 1))
        session = plait.Session(graph)
        session.run({"x": np.float32([[1, 2, 3]])})
        session.export(folder / "tuned.safetensors", "tuned", like=folder / "original.safetensors")
        assert_array_equal(load_file(folder / "tuned.safetensors")["fc.weight"], weight - [1, 2, 3])
        self.assertEqual(session.params()["tuned.gain"], 1)
        assert_array_equal(session.params()["frozen.w"], weight.T)

    def test_a_model_that_has_parts_serves_twice_under_one_name(self):
        graph = plait.Graph()
        graph.output("y", graph.input("x", "f32", []) * graph.param("w", "f32", [], value=3))
        for name, uses in [("inner", 1), ("outer", 2)]:
            part, graph = graph, plait.Graph()
            x = graph.input("x", "f32", [])
            for _ in range(uses):
                [x] = plait.model(part, x, name)
            graph.output("y", x)
        session = plait.Session(graph)
        self.assertEqual(session.run({"x": np.float32(2)})["y"], 18)
        self.assertEqual(list(session.params()), ["outer.inner.w"])


class Vars(unittest.TestCase):
    def assert_as_numpy(self, function, x=X, shape=None):
        for got, want in zip(evaluate(function, x, shape), function(x), strict=True):
            assert_allclose(got, want, rtol=1e-6, strict=True)

    def test_arithmetic_takes_vars_numbers_and_arrays_on_either_side(self):
        row = np.float32([1, 2, 4])
        self.assert_as_numpy(lambda x: [x + 1, 1 - x, row * x, x / row, 2 / (x + 0.5), -x, abs(x)])
        self.assert_as_numpy(lambda x: [x**2, 2**x, x * np.float32(3), x - x[0], x.T])
        self.assert_as_numpy(lambda x: [x[0] @ x[1].T, row @ x[0].T, x.reshape(-1, 6), *x])
        self.assert_as_numpy(lambda x: [x * 3 - 2**40, x.astype(np.int32)], X.astype(np.int64))

    def test_comparisons_are_false_of_a_nan(self):
        x = np.float32([1, 2, 3, np.nan])
        self.assert_as_numpy(lambda x: [x < 2, x <= 2, x > 2, x >= 2, x == 2, x != 2], x)
        self.assert_as_numpy(lambda x: [(x > 1) & (x < 3), (x < 2) | (x > 2), ~(x > 1)], x)

    def test_a_number_that_a_half_cannot_hold_is_not_rounded_first(self):
        [y] = evaluate(lambda x: [x * 1e-9], np.float16([60000]))
        assert_array_equal(y, np.float16([6e-5]), strict=True)

    def test_slices_are_pythons_for_a_fixed_and_a_named_length(self):
        ends = [None, -(10**20), -5, -2, -1, 0, 1, 4, 9]
        keys = [slice(*key) for key in itertools.product(ends, ends, [None, 2, -1, -3])]
        for shape in [5], ["n"]:
            self.assert_as_numpy(lambda x: [x[key] for key in keys], np.float32(range(5)), shape)

    def test_indices_combine(self):
        def index(x):
            ids = np.array([[2, 0], [-1, 1]])
            return [x[-1], x[1, 0, 2], x[..., 1], x[None, :, None], x[ids], x[:, 1:, ids], x[()]]

        for shape in X.shape, ["a", "b", "c"]:
            self.assert_as_numpy(index, shape=shape)

    def test_bad_indices_are_refused(self):
        x = plait.Graph().input("x", "f32", [4, "n"])
        for key in [4, -5, (0, 0, 0), ([0], [0]), x > 0, True]:
            self.assertRaises(IndexError, x.__getitem__, key)
        with self.assertRaisesRegex(ValueError, "out of range"):
            evaluate(lambda x: [x[4]], shape=["n", 2, 3])

    def test_named_sizes_have_the_arithmetic_of_numbers(self):
        x = plait.Graph().input("x", "f32", ["n", 6])
        self.assertEqual(x.reshape(x.shape[0] * 2, -1).shape, ("=2*n", 3))
        self.assertEqual((3 * x.shape[0] + 6) // 3 - x.shape[0], 2)
        self.assert_as_numpy(
            lambda x: [x / x.shape[0], x[: x.shape[0] - 1], x[x.shape[0] // 2]], shape=["n", 2, 3]
        )

    def test_a_bound_that_is_a_named_size_may_be_negative(self):
        def backwards(x):
            n = x.shape[0]
            return [x[n - 5 :: -1], x[: n - 5 : -1], x[-n:], x[n % 3]]

        self.assert_as_numpy(backwards, shape=["n", 2, 3])
        n = plait.Graph().input("x", "f32", ["n"]).shape[0]
        self.assertRaises(TypeError, max, n, 2 * n)
        self.assertEqual("size " + n, "size n")

    def test_a_var_has_no_truth(self):
        self.assertRaisesRegex(TypeError, "where", bool, plait.Graph().input("x", "f32", []) > 0)


class Operators(unittest.TestCase):
    def test_each_is_a_function_with_its_summary_and_its_attributes(self):
        listing = subprocess.check_output([PLAIT, "ops"], text=True)
        operators = re.findall(r"^(\w+)\(.*?\)(.*)\n +(.*)", listing, re.M)
        self.assertGreater(len(operators), 50)
        for name, attributes, summary in operators:
            function = getattr(plait, "logical_not" if name == "not" else name)
            if name not in ("constant", "grad"):
                self.assertEqual(function.__doc__, summary)
            for attribute in re.findall(r"(?:^|,) +(\w+)", re.sub(r"\(.*?\)", "", attributes)):
                self.assertIn(attribute, inspect.signature(function).parameters)

    def test_attributes_take_numpys_types(self):
        def build(x):
            yield plait.sum(x, axes=np.int64(1), keepdims=np.True_, dtype=np.float16)
            yield plait.concat([x, x[:1]], axis=0)
            yield plait.where(x > 0, x, -np.inf)
            yield plait.constant(x.graph, [[1, 2]], "float32")

        want = [X.sum(1, np.float16, keepdims=True), np.concatenate([X, X[:1]])]
        want += [np.where(X > 0, X, -np.inf), np.float32([[1, 2]])]
        for got, expected in zip(evaluate(build), want, strict=True):
            assert_array_equal(got, expected, strict=True)

    def test_the_gradient_of_split_rows_is_whole(self):
        graph = plait.Graph(mesh={"dp": 2})
        x = graph.input("x", "f32", ["n", 2], placement={"dp": plait.Shard(0)})
        gamma = graph.input("gamma", "f32", [2])
        [dgamma] = plait.grad(plait.sum(plait.rms_norm(x, gamma, eps=0)), [gamma])
        graph.output("dgamma", dgamma)
        graph.output("whole", plait.redistribute(x, {"dp": plait.Shard(1, sizes=[0, 2])}))
        outputs = plait.Session(graph).run({"x": [[3, 4], [1, 7]], "gamma": [1, 1]})
        assert_allclose(outputs["dgamma"], [1.048528, 2.531371], rtol=1e-6)
        assert_array_equal(outputs["whole"], [[3, 4], [1, 7]])

    def test_a_session_trains_in_a_precision_and_within_bounds(self):
        graph = plait.Graph()
        w = graph.param("w", "f32", [2, 2], value=1 + 2**-12)
        graph.output("square", w @ w)
        plait.sgd(-plait.sum(w @ w), [w], 1, bounds={"w": (-np.inf, 2)})
        session = plait.Session(graph, precision="bf16")
        self.assertEqual([session.run({})["square"][0, 0] for _ in range(2)], [2, 8])

    def test_an_operator_may_have_several_outputs(self):
        graph = plait.Graph({"devices": 2})
        pieces = [graph.param(f"p{i}", "f32", [i + 1], placement=i, value=i) for i in range(2)]
        graph.output("y", plait.all_gather(pieces, schedule="ring")[1])
        assert_array_equal(plait.Session(graph).run()["y"], [0, 1, 1])


class Mistakes(unittest.TestCase):
    def test_a_mistake_names_its_line_and_leaves_the_graph_as_it_was(self):
        graph = plait.Graph({"dp": 2})
        x = graph.input("x", "f16", [2, 3])
        other = plait.Graph().input("other", "f16", [2, 3])
        graph.output("x", x)
        before = graph.to_json()
        line = inspect.currentframe().f_lineno + 2
        with self.assertRaisesRegex(ValueError, rf"matmul at python_graph_test.py:{line}\b"):
            x @ x
        for mistake, message in [
            (lambda: x + other, "another graph"),
            (lambda: plait.softmax(x, causal="yes"), 'unknown value "yes"'),
            (lambda: plait.redistribute(x, {"tp": plait.Shard(0)}), "tp"),
            (lambda: graph.input("x", "f32", []), "twice"),
            (lambda: graph.input("y", "f64", []), "f64"),
            (lambda: graph.input("y", "f32", [-1]), r"y \(input\)"),
            (lambda: graph.param("w", "f32", [2], value=[1, 2, 3]), r"shape \[3\]"),
            (lambda: graph.input("y", "f32", [None]), "needs a name"),
            (lambda: graph.input("y", "f32", [2], placement={"dp": 0}), "Shard"),
            (lambda: x.named("y"), "declared"),
            (lambda: graph.update(x, x), "not a param"),
            (lambda: graph.output("y", other), "another graph"),
            (lambda: plait.grad(x, [x]), "seed"),
        ]:
            self.assertRaisesRegex(ValueError, message, mistake)
        self.assertEqual(graph.to_json(), before)

    def test_a_mistake_that_shows_only_in_a_run_names_its_line(self):
        graph = plait.Graph()
        graph.output("y", graph.input("x", "f32", [2])[graph.input("ids", "i64", [1])])
        line = inspect.currentframe().f_lineno - 1
        session = plait.Session(graph)
        del graph
        with self.assertRaisesRegex(ValueError, rf"python_graph_test.py:{line}\b"):
            session.run({"x": [1, 2], "ids": [2]})


class Files(unittest.TestCase):
    def test_a_saved_graph_can_be_loaded_and_extended(self):
        graph, w = plait.Graph(), np.float32([1, 2, 3])
        y = graph.input("x", "f32", X.shape) * graph.param("w", "f32", [3], value=w)
        graph.output("z", y.named("y") + 1)
        w[:] = 0  # The graph has its own copy.
        with tempfile.TemporaryDirectory() as folder:
            graph.save(Path(folder, "g.json"), weights=Path(folder, "g.safetensors"))
            graph.param("more", "f32", [3], value=w)
            saved = Path(folder, "g.safetensors").read_bytes()
            for bad in "missing/g.json", "g.onnx", "g.safetensors":
                with self.assertRaises((OSError, ValueError)):
                    graph.save(Path(folder, bad), weights=Path(folder, "g.safetensors"))
            self.assertEqual(Path(folder, "g.safetensors").read_bytes(), saved)
            loaded = plait.Graph.load(Path(folder, "g.json"))
            loaded.output("twice", 2 * loaded["y"])
            outputs = plait.Session(loaded).run({"x": X})
        assert_array_equal(outputs["z"], X * [1, 2, 3] + 1)
        assert_array_equal(outputs["twice"], X * [2, 4, 6])

    def test_a_plan_shows_as_its_picture(self):
        graph = plait.Graph({"dp": 2})
        graph.output(
            "y", plait.sum(graph.input("x", "f32", ["n"], placement={"dp": plait.Shard(0)}))
        )
        for plan in graph.plan({"n": 5}), plait.Session(graph).plan({"n": 5}):
            self.assertTrue(ElementTree.fromstring(plan._repr_svg_()).tag.endswith("svg"))
            self.assertEqual(plan.report["inputs"]["x"]["pieces"], [[3], [2]])
            self.assertIn("sum(x)", str(plan))
        self.assertRaisesRegex(ValueError, r"\(dims=\)", graph.plan)


class Manual(unittest.TestCase):
    def test_its_graph_prints_what_it_says(self):
        page = (Path(__file__).resolve().parents[2] / "docs/python.md").read_text()
        program = re.search(r"## Graphs\s+```python\n(.*?)```", page, re.S)[1]
        printed = []
        exec(program, {"plait": plait, "print": printed.append})
        self.assertEqual(str(*printed), program.rpartition("# ")[2].strip())
