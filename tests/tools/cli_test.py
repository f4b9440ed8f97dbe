"""The command line, as a user meets it."""

import json
import os
import pty
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
from program import PLAIT, SANITIZER_OPTIONS
from safetensors.numpy import load_file, save_file

EMULATED = PLAIT.with_name("plait-emulated")
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", **SANITIZER_OPTIONS}
GRAPH = {
    "plait": 1,
    "mesh": [{"name": "dp", "size": 2}],
    "weights": "weights.safetensors",
    "inputs": [
        {"name": "x", "dtype": "f32", "shape": ["batch", 3], "placement": {"dp": {"shard": 0}}},
        {"name": "ids", "dtype": "i32", "shape": [2]},
    ],
    "params": [{"name": "w", "dtype": "f32", "shape": [3, 4]}],
    "nodes": [
        {"op": "matmul", "in": ["x", "w"], "out": ["y"]},
        {"op": "gather", "in": ["y", "ids"], "out": ["picked"]},
    ],
    "outputs": ["y", "picked"],
}
X = np.arange(15.0).reshape(5, 3)
W = np.arange(12, dtype=np.float32).reshape(3, 4)
FED = ["graph.json", "-i", "x=x.npy", "-i", "rest.safetensors"]


class InAFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="plait test ")))
        (self.folder / "graph.json").write_text(json.dumps(GRAPH))
        np.save(self.folder / "x.npy", np.asfortranarray(X))
        save_file({"ids": np.array([4, 0]), "unused": W}, self.folder / "rest.safetensors")
        save_file({"w": W}, self.folder / "weights.safetensors")

    def plait(self, *args, program=PLAIT, status=0, env=NO_GPUS, **options):
        done = subprocess.run(
            [program, *args],
            cwd=self.folder,
            env=env,
            capture_output=True,
            text=True,
            **options,
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def graph(self, **fields):
        (self.folder / "graph.json").write_text(json.dumps({"plait": 1, **fields}))


class CommandLine(InAFolder):
    def test_run_summarises_and_saves_whole_outputs(self):
        done = self.plait("run", *FED, "-o", "out.safetensors")
        self.assertRegex(done.stdout, r"^y +f32\[5, 4\] +min 20 +mean 123.5 +max 281\npicked ")
        self.assertIn("dp=2 on cpu", done.stderr)
        outputs = load_file(self.folder / "out.safetensors")
        np.testing.assert_array_equal(outputs["y"], X @ W)
        np.testing.assert_array_equal(outputs["picked"], (X @ W)[[4, 0]])

    def test_quantize_rounds_weights_or_says_that_it_found_none(self):
        self.assertIn("nothing was quantised", self.plait("run", *FED, "--quantize", "int8").stderr)
        w = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
        save_file({"w": w}, self.folder / "weights.safetensors")
        np.save(self.folder / "x.npy", np.eye(64))
        self.graph(
            weights="weights.safetensors",
            inputs=[{"name": "x", "dtype": "f32", "shape": [64, 64]}],
            params=[{"name": "w", "dtype": "f32", "shape": [64, 16]}],
            nodes=[{"op": "matmul", "in": ["x", "w"], "out": ["y"]}],
            outputs=["y"],
        )
        self.plait("run", "graph.json", "-i", "x.npy", "--quantize", "int8", "-o", ".")
        step = np.abs(w).max(axis=0) / 127
        np.testing.assert_allclose(
            np.load(self.folder / "y.npy"), np.round(w / step) * step, rtol=1e-6
        )
        imported = ["import", "graph.json", "--quantize", "int8", "-o"]
        self.assertIn("would replace", self.plait(*imported, "weights.json", status=2).stderr)
        save_file({"w": -w}, self.folder / "tuned.safetensors")
        self.plait(*imported, "int8.json", "--weights", "tuned.safetensors")
        self.plait("run", "int8.json", "-i", "x.npy", "-o", ".")
        np.testing.assert_allclose(
            np.load(self.folder / "y.npy"), np.round(-w / step) * step, rtol=1e-6
        )
        self.assertIn("w.int4", self.plait("plan", "graph.json", "--quantize", "int4").stdout)
        self.assertIn(
            "int2", self.plait("plan", "graph.json", "--quantize", "int2", status=2).stderr
        )

    def test_a_folder_gets_npy_files_and_keeps_its_others(self):
        self.plait("run", *FED, "-o", ".", "--mesh", "dp=3,tp=2", "--shard", "w*=tp:1/2")
        np.testing.assert_array_equal(np.load(self.folder / "y.npy"), X @ W)
        np.testing.assert_array_equal(np.load(self.folder / "x.npy"), X)

    def test_a_folder_takes_more_outputs_than_files_may_be_open(self):
        outputs = [{"name": f"y{i}", "var": "y"} for i in range(150)]
        (self.folder / "graph.json").write_text(json.dumps({**GRAPH, "outputs": outputs}))
        self.plait(
            "run",
            *FED,
            "-o",
            "out",
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)),
        )
        self.assertEqual(len(list((self.folder / "out").iterdir())), 150)

    def test_bad_input_exits_2_and_leaves_the_old_output(self):
        np.save(self.folder / "wide.npy", np.zeros((5, 7)))
        np.save(self.folder / "far.npy", np.array([0, 99]))
        (self.folder / "out.safetensors").write_text("old")
        before = sorted(self.folder.iterdir())
        for args, words in [
            (["missing.json"], ["missing.json", "No such file"]),
            (["x.npy"], ["x.npy", "not UTF-8"]),
            (FED[:3], ["ids", "not fed"]),
            ([*FED, "-i", "x=x.npy"], ["x (input)", "twice"]),
            ([*FED, "-i", "z=x.npy"], ['"z"', "x, ids"]),
            ([*FED, "-i", "wide.npy"], ["wide.npy", "NAME=FILE"]),
            (["graph.json", "-i", "x=wide.npy"], ["x (input)", "[5, 7]"]),
            ([*FED[:3], "-i", "ids=far.npy"], ["picked", "99"]),
            ([*FED, "--weights", "rest.safetensors"], ["w (param)", "rest.safetensors"]),
            ([*FED, "--dim", "batch=6"], ["batch", "5", "6"]),
            ([*FED, "--dim", "bach=5"], ["bach", "batch"]),
            ([*FED, "--mesh", "dp"], ["--mesh", "NAME=N"]),
            ([*FED, "--mesh", "dp=0"], ["dp", "size 0"]),
            ([*FED, "--shard", "v=dp:0"], ["--shard", '"v"']),
            ([*FED, "--shard", "w=dp:2"], ["w (param)", "axis 2"]),
            ([*FED, "--devices", "gpu"], ["gpu", "cpu"]),
            ([*FED, "--devices", "cuda:-1"], ["cuda:-1", "cuda:0"]),
            ([*FED, "--transport", "mpi"], ["mpi", "nccl"]),
            ([*FED, "--cuda-graph", "yes"], ["yes", "off"]),
            ([*FED, "--sm-margin", "8"], ["--sm-margin", "8,16"]),
            ([*FED, "--sm-margin", "8,-1"], ["--sm-margin", "-1"]),
            ([*FED, "--threads", "0"], ["--threads"]),
            ([*FED, "--max-memory", "100"], ["100 B", "memory"]),
            ([*FED, "--max-memory", "0.125KiB"], ["128 B", "memory"]),
            ([*FED, "--max-memory", "3 apples"], ["1.5GiB"]),
            ([*FED, "--weights", ""], ["empty"]),
            ([*FED, "--trace", "out.safetensors"], ["both"]),
            ([*FED, "--trace", "."], ["folder"]),
            ([*FED, "--trace", "nowhere/t.json"], ["nowhere"]),
            (["graph.json", "--random", "1"], ["--dim batch=N"]),
        ]:
            with self.subTest(args):
                done = self.plait("run", *args, "-o", "out.safetensors", status=2)
                self.assertEqual(
                    [word for word in words if word not in done.stderr], [], done.stderr
                )
                self.assertEqual(done.stdout, "")
        self.assertEqual((self.folder / "out.safetensors").read_text(), "old")
        self.assertEqual(sorted(self.folder.iterdir()), before)

    def test_an_error_of_the_library_names_the_flag_that_cures_it(self):
        self.assertIn("(--dim NAME=N)", self.plait("plan", "graph.json", status=2).stderr)
        done = self.plait("run", *FED, "--max-memory", "100", status=2)
        self.assertIn("(--max-memory)", done.stderr)
        self.graph(params=GRAPH["params"], outputs=["w"])
        self.assertIn("(--weights)", self.plait("run", "graph.json", status=2).stderr)
        done = self.plait("plan", "graph.json", "--auto-shard", status=2)
        self.assertIn("(--mesh dp=2,tp=2)", done.stderr)

    def test_a_failed_write_or_a_timeout_exits_1_and_leaves_the_old_output(self):
        (self.folder / "out.safetensors").write_text("old")
        run = ["run", *FED, "-o", "out.safetensors"]
        self.plait(
            *run, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))
        )
        self.assertIn("timeout", self.plait(*run, "--timeout", "1e-12", status=1).stderr)
        self.assertEqual((self.folder / "out.safetensors").read_text(), "old")

    def test_random_values_depend_on_the_seed_and_not_the_mesh(self):
        def outputs(seed, mesh):
            options = f"--random {seed} --dim batch=9 --mesh {mesh} -o out.safetensors"
            self.plait("run", "graph.json", *options.split())
            return load_file(self.folder / "out.safetensors")["y"]

        (self.folder / "weights.safetensors").unlink()
        np.testing.assert_allclose(outputs(1, "dp=1"), outputs(1, "dp=4"), atol=1e-5)
        self.assertFalse(np.allclose(outputs(1, "dp=1"), outputs(2, "dp=1")))

    def test_an_axis_that_splits_nothing_gets_a_warning(self):
        self.assertIn('"tp" splits nothing', self.plait("run", *FED, "--mesh", "tp=2").stderr)
        self.assertNotIn("warning", self.plait("run", *FED, "--mesh", "dp=3").stderr)

    def test_plan_needs_neither_weights_nor_inputs(self):
        (self.folder / "weights.safetensors").unlink()
        plan = json.loads(self.plait("plan", "graph.json", "--dim", "batch=5", "--json").stdout)
        self.assertEqual(plan["moved_bytes"], 0)
        self.assertEqual(plan["outputs"]["y"]["pieces"], [[3, 4], [2, 4]])
        self.assertEqual(plan["outputs"]["picked"]["placement"], {"dp": "partial"})
        self.assertIn("@1 gather", self.plait("plan", *FED, "--instructions").stdout)

    def test_a_trace_has_a_track_for_each_comp_node(self):
        self.plait("run", *FED, "--trace", "trace.json")
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        products = [
            tracks[e["tid"]] for e in events if e["ph"] == "X" and e["name"] == "y (matmul)"
        ]
        self.assertEqual(products, ["comp node 0", "comp node 1"])

    def test_bench_reports_a_median(self):
        report = json.loads(self.plait("bench", *FED, "--runs", "3", "--json").stdout)
        self.assertEqual(report["runs"], 3)
        self.assertLessEqual(report["min_ms"], report["median_ms"])
        self.assertLessEqual(report["median_ms"], report["max_ms"])

    def test_long_work_shows_progress_on_a_terminal(self):
        screen, terminal = pty.openpty()
        command = [PLAIT, "bench", *FED, "--runs", "2000000000"]
        with subprocess.Popen(command, cwd=self.folder, env=NO_GPUS, stderr=terminal) as process:
            os.close(terminal)
            shown = b""
            while b"%" not in shown:
                shown += os.read(screen, 1000)
            process.kill()
        os.close(screen)
        self.assertRegex(shown.decode(), r"timing \[[#.]+\]")

    def test_a_gpu_that_is_not_there_is_refused_with_the_reason(self):
        done = self.plait("run", *FED, "--devices", "cuda:0", status=1)
        self.assertRegex(done.stderr, "cuda:0 cannot be used: .*(without CUDA|driver|no GPU)")

    def test_it_starts_without_the_cuda_libraries(self):
        self.assertNotRegex(subprocess.check_output(["ldd", PLAIT], text=True), "libcu|libnccl")

    @unittest.skipUnless(EMULATED.exists(), "this build has no CUDA")
    def test_positions_get_a_gpu_each_or_share_with_a_warning(self):
        done = self.plait("run", *FED, "-o", "out.safetensors", program=EMULATED)
        self.assertEqual(done.stderr, "plait: running as dp=2 on cuda:0,cuda:1\n")
        np.testing.assert_array_equal(load_file(self.folder / "out.safetensors")["y"], X @ W)
        done = self.plait("run", *FED, "--mesh", "dp=9", "--tf32", program=EMULATED)
        self.assertRegex(done.stderr, "9 positions share 8 GPUs(.|\n)*,cuda:7\n")
        done = self.plait("run", *FED, "--sm-margin", "1,4", program=EMULATED, status=2)
        self.assertIn("4 of its 4 multiprocessors", done.stderr)

    @unittest.skipUnless(EMULATED.exists(), "this build has no CUDA")
    def test_gpus_that_cannot_be_used_are_named_with_the_reason(self):
        for machine, reason in [
            ({"PLAIT_EMULATED_DRIVER": "12040"}, "driver is for CUDA 12.4, and Plait needs"),
            ({"PLAIT_EMULATED_SM": "75"}, "cuda:0 cannot be used: it is older than sm_80"),
        ]:
            done = self.plait("run", *FED, program=EMULATED, env=machine)
            self.assertRegex(done.stderr, f"{reason}.*; using the CPU\n(.|\n)* on cpu")
            self.assertIn(reason, self.plait("devices", program=EMULATED, env=machine).stderr)
            done = self.plait("run", *FED, "--devices", "cpu", program=EMULATED, env=machine)
            self.assertNotIn(reason, done.stderr)

    @unittest.skipUnless(EMULATED.exists(), "this build has no CUDA")
    def test_a_plan_for_gpus_needs_none(self):
        ring = PLAIT.parents[1] / "examples/contrastive.json"
        done = self.plait("plan", ring, "--devices", "cuda:0,cuda:1", "--instructions")
        self.assertRegex(done.stdout, r"@1c copy b\d+@0")

    def test_it_describes_itself(self):
        self.assertRegex(self.plait("--version").stdout, r"^plait \d+\.\d+\.\d+\n$")
        self.assertIn("--trace", self.plait("run", "--help").stdout)
        self.assertIn("rms_norm(x, gamma)  eps=1e-05", self.plait("ops").stdout)
        self.assertRegex(self.plait("devices").stdout, r"^cpu +\d+ threads")
        self.assertIn("bench", self.plait(status=2).stderr)
