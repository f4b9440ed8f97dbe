"""The tools for looking into a graph."""

import json
import re
from xml.etree import ElementTree

import numpy as np
from cli_test import FED, PLAIT, InAFolder, W, X
from safetensors.numpy import load_file

RING = PLAIT.parents[1] / "examples/contrastive.json"
DP = [{"name": "dp", "size": 2}]
ROWS = {"dp": {"shard": 0}}
SVG = "{http://www.w3.org/2000/svg}"


def param(name, value, dtype="f32", **fields):
    return {"name": name, "dtype": dtype, "shape": np.shape(value), "value": value, **fields}


def node(op, out, *inputs, **attributes):
    return {"op": op, "in": inputs, "out": [out], **attributes}


def grad(of, *wrt, **fields):
    return {"op": "grad", "of": [of], "wrt": wrt, "out": [f"d{var}" for var in wrt], **fields}


class Check(InAFolder):
    def verdicts(self, *args, status=0):
        lines = self.plait("check", *args, status=status).stdout.splitlines()[:-1]
        return [" ".join(line.split()[:3]) for line in lines if not line.startswith("The first")]

    def test_a_sound_graph_passes_both_ways(self):
        self.assertEqual(
            self.verdicts(RING, "--mesh", "dp=3"),
            [f"ok {name} one" for name in ["loss", "dimage", "dscale"]]
            + ["ok dimage finite", "ok dscale finite"],
        )

    def test_a_sum_that_depends_on_the_mesh_fails(self):
        # Each device's own total is rounded to f32, which loses the ones.
        x = param("x", [[1e8, 1], [-1e8, 1]], placement=ROWS)
        nodes = [node("sum", "s", "x", axes=[0]), node("sum", "y", "s")]
        self.graph(mesh=DP, params=[x], nodes=nodes, outputs=["y"])
        self.assertEqual(self.verdicts("graph.json", status=1), ["FAILED y one"])
        self.assertEqual(self.verdicts("graph.json", "--tolerance", "2"), ["ok y one"])

    def test_the_first_node_whose_bits_differ_is_named(self):
        x = param("x", [1, 0, 2**-24, 2**-24], placement=ROWS)
        nodes = [node("abs", "a", "x"), node("sum", "s", "a"), node("neg", "y", "s")]
        self.graph(mesh=DP, params=[x], nodes=nodes, outputs=["y"])
        self.assertEqual(self.verdicts("graph.json"), ["ok y one"])
        said = self.plait("check", "graph.json", "--tolerance", "0", status=1).stdout
        self.assertIn(
            "The first node that differs is s (sum): element 0 is 1.00000012, not 1", said
        )
        self.assertIn("the same bits", self.plait("check", "graph.json", "--reproducible").stdout)

    def test_a_gradient_that_misses_a_path_fails(self):
        nodes = [
            node("cast", "whole", "x", dtype="i64"),
            node("cast", "same", "whole", dtype="f32"),
            node("add", "twice", "x", "same"),
            node("sum", "y", "twice"),
            grad("y", "x"),
        ]
        self.graph(params=[param("x", [1e9, 3e9])], nodes=nodes, outputs=["dx"])
        self.assertEqual(self.verdicts("graph.json", status=1), ["ok dx one", "FAILED dx finite"])

    def test_inner_vars_seeds_stop_grad_pins_and_half_types_are_followed(self):
        nodes = [
            node("tanh", "t", "x"),
            node("stop_grad", "held", "t"),
            node("mul", "p", "t", "held"),
            node("copy", "y", "p", device=1),
            node("copy", "seed", "x", device=1),
            grad("y", "x", "t", seed=["seed"]),
        ]
        x = param("x", [0.5, -1, 2], "bf16", placement=ROWS)
        self.graph(mesh=DP, params=[x], nodes=nodes, outputs=["dx"])
        self.assertEqual(self.verdicts("graph.json"), ["ok dx one", "ok dx finite", "ok dt finite"])

    def test_a_training_graph_is_checked_without_its_optimiser(self):
        nodes = [
            node("sin", "s", "x"),
            node("sum", "y", "s"),
            grad("y", "x"),
            node("adamw", "norm", "y", "x", lr=0.1, state_placement=ROWS),
            node("neg", "less", "norm"),
        ]
        self.graph(
            mesh=DP,
            params=[param("x", [0.5, -1, 2])],
            nodes=nodes,
            outputs=["less"],
            recompute=[{"from": ["x"], "to": ["y"]}],
        )
        self.assertEqual(self.verdicts("graph.json"), ["ok less one", "ok dx finite"])

    def test_the_tolerance_is_that_of_the_coarsest_type_behind_an_output(self):
        nodes = [
            node("cast", "half", "x", dtype="f16"),
            node("cast", "y", "half", dtype="f32"),
            node("cast", "z", "b", dtype="f32"),
        ]
        params = [param("x", 1), param("b", 1, "bf16")]
        self.graph(params=params, nodes=nodes, outputs=["x", "y", "z"])
        shown = re.findall(r"tolerance (\S+)", self.plait("check", "graph.json").stdout)
        self.assertEqual(shown, ["0.0001", "0.01", "0.05"])

    def test_a_kink_is_neither_passed_nor_failed(self):
        nodes = [node("relu", "y", "x"), grad("y", "x")]
        self.graph(params=[param("x", 0)], nodes=nodes, outputs=["dx"])
        self.assertEqual(self.verdicts("graph.json"), ["ok dx one", "unsure dx finite"])


class Run(InAFolder):
    def test_it_stops_at_the_node_that_makes_a_nan(self):
        nodes = [node("exp", "a", "fed"), node("log", "b", "x"), node("add", "c", "a", "b")]
        self.graph(params=[param("fed", "nan"), param("x", 1)], nodes=nodes, outputs=["c"])
        done = self.plait("run", "graph.json", "--stop-at-nan", status=1)
        self.assertIn("fed (param) has a NaN", done.stderr)
        self.graph(params=[param("fed", "nan"), param("x", -1)], nodes=nodes, outputs=["c"])
        self.assertIn("b (log)", self.plait("run", "graph.json", "--stop-at-nan", status=1).stderr)

    def test_it_finds_a_nan_that_a_chain_of_kernels_would_hide(self):
        x = {"name": "x", "dtype": "f32", "shape": [4096], "value": -1}
        nodes = [node("log", "a", "x"), node("less", "y", "a", "x")]
        self.graph(params=[x], nodes=nodes, outputs=["y"])
        self.assertIn("log+less", self.plait("plan", "graph.json", "--instructions").stdout)
        self.assertIn("a (log)", self.plait("run", "graph.json", "--stop-at-nan", status=1).stderr)

    def test_any_var_can_be_fetched(self):
        file = json.loads((self.folder / "graph.json").read_text())
        self.graph(**{**file, "outputs": ["picked"]})
        fetches = ["--fetch", "y", "--fetch", "w", "--fetch", "picked"]
        self.plait("run", *FED, *fetches, "-o", "out.safetensors")
        outputs = load_file(self.folder / "out.safetensors")
        np.testing.assert_array_equal(outputs["y"], X @ W)
        np.testing.assert_array_equal(outputs["w"], W)
        done = self.plait("run", *FED, "--fetch", "pickd", status=2)
        self.assertIn('nearest is "picked"', done.stderr)

    def test_a_profile_counts_the_calls_of_each_operator_in_one_run(self):
        table = self.plait("bench", *FED, "--runs", "3", "--profile").stdout
        self.assertRegex(table, r"\nmatmul +matmul +2 ")
        self.assertAlmostEqual(sum(map(float, re.findall(r"([\d.]+)%", table))), 100, delta=0.5)


class Plan(InAFolder):
    def graph_that_moves(self, x="x", y="y"):
        self.graph(
            mesh=DP,
            inputs=[
                {"name": x, "dtype": "f32", "shape": [6, 4], "placement": {"dp": {"shard": 1}}}
            ],
            params=[param("g", [1, 2, 3, 4])],
            nodes=[node("rms_norm", y, x, "g")],
            outputs=[y],
        )

    def picture(self, *args):
        self.plait("plan", *args, "--svg", "plan.svg")
        return ElementTree.parse(self.folder / "plan.svg").getroot()

    def test_it_explains_each_move_and_the_memory_of_each_position(self):
        self.graph_that_moves()
        plan = json.loads(self.plait("plan", "graph.json", "--json").stdout)
        [move] = plan["moves"]
        self.assertEqual((move["var"], move["node"]), ("x", "y (rms_norm)"))
        self.assertEqual((move["from"], move["to"]), ({"dp": {"shard": 1}}, ROWS))
        self.assertEqual(move["bytes"], 2 * 3 * 2 * 4)
        held = [(p["input_bytes"], p["param_bytes"], p["output_bytes"]) for p in plan["positions"]]
        self.assertEqual(held, [(48, 16, 48)] * 2)
        self.assertEqual(plan["device_bytes"], {"cpu": plan["memory_bytes"]})
        text = self.plait("plan", "graph.json").stdout
        self.assertRegex(text, r"48 B +y \(rms_norm\) +x, from \{dp: shard 1\} to \{dp: shard 0\}")
        self.assertRegex(text, r"0-1 +cpu .* 16 B +48 B +48 B")

    def test_the_moves_of_operators_and_gradients_add_up(self):
        plan = json.loads(self.plait("plan", RING, "--json").stdout)
        self.assertEqual(sum(move["bytes"] for move in plan["moves"]), plan["moved_bytes"])
        last = {"node": "dscale (grad)", "var": "the gradient of scale", "from": {"dp": "partial"}}
        self.assertEqual(plan["moves"][-1], {**plan["moves"][-1], **last})

    def test_a_picture_has_every_step_of_a_small_plan_and_the_start_of_a_large_one(self):
        def count(picture, *kinds):
            marks = [*picture.iterfind(f"{SVG}g[@transform]/*"), *picture]
            return sum(mark.get("class") in kinds for mark in marks)

        plan = json.loads(self.plait("plan", RING, "--json").stdout)
        small = self.picture(RING)
        self.assertEqual(count(small, "kernel"), plan["kernels"])
        self.assertEqual(count(small, "copy", "fetch"), plan["copies"])
        self.assertEqual(count(small, "wait"), plan["waits"])
        self.graph(
            **json.loads(
                RING.read_text().replace("[3, 2]", "[400, 2]").replace('"value": [', '"doc": [')
            )
        )
        large = self.picture("graph.json", "--mesh", "dp=40")
        self.assertRegex("".join(large.itertext()), "first 48.* 40 comp nodes, 16 are shown")
        self.assertLessEqual(count(large, "kernel", "copy", "fetch"), 16 * 48)

    def test_names_stay_text(self):
        name = '../<b>&"\\$0\x1b[2J\n\x9b\u202e\uffff名'
        self.graph_that_moves(x=name + "x", y=name)
        for args in [
            ["plan", "--instructions"],
            ["run", "--random", "1", "-o", "out", "--trace", "trace.json"],
            ["check", "--random", "1"],
        ]:
            shown = self.plait(args[0], "graph.json", *args[1:]).stdout
            self.assertIn(r"\x1b[2J\x0a\xc2\x9b\xe2\x80\xae", shown)
            self.assertNotRegex(shown, "[\x1b\x9b\u202e]")
        self.assertEqual(self.plait("run", "graph.json", status=2).stderr.count("\n"), 1)
        self.assertEqual(len(list((self.folder / "out").iterdir())), 1)
        self.assertIn(
            name, json.loads(self.plait("plan", "graph.json", "--json").stdout)["outputs"]
        )
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        self.assertIn(name + " (rms_norm)", [event["name"] for event in events])
        self.assertIn('<b>&"\\$0\\u001b[2J\\n', "".join(self.picture("graph.json").itertext()))
