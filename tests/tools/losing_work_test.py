"""However a run ends, its finished steps are kept, and a slip destroys no file."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
from cli_test import NO_GPUS, PLAIT, InAFolder
from files_test import limit
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

RANDOM = np.random.default_rng(1)
X = RANDOM.normal(size=(1000, 4)).astype("f4")
DATA = {"x": X, "y": X @ np.array([[1], [-2], [3], [0.5]], "f4") + 3}
WITH_A_NAN = {**DATA, "x": np.where(np.arange(1000)[:, None] == 777, np.nan, X)}
ROWS = {"dtype": "f32", "placement": {"dp": {"shard": 0}}}
MESHES = [["--mesh", "dp=1"], ["--mesh", "dp=3"]]
TRAIN = ["run", "graph.json", "-i", "data.st", "--batch", "10"]
ENDLESS = ["--steps", "999999999", "--save", "ck", "--log", "log"]
SIGNALS = [
    signal.Signals[f"SIG{name}"] for name in ["INT", "TERM", "HUP", "USR1", "USR2", "XCPU", "ALRM"]
]


def regression(op="adamw", lr=0.05):
    return {
        "mesh": [{"name": "dp", "size": 1}],
        "weights": "weights.st",
        "inputs": [
            {"name": "x", "shape": ["n", 4], **ROWS},
            {"name": "y", "shape": ["n", 1], **ROWS},
        ],
        "params": [
            {"name": "w", "dtype": "f32", "shape": [4, 1]},
            {"name": "b", "dtype": "f32", "shape": [1], "value": 0},
        ],
        "nodes": [
            {"op": "matmul", "in": ["x", "w"], "out": ["xw"]},
            {"op": "add", "in": ["xw", "b"], "out": ["guess"]},
            {"op": "sub", "in": ["guess", "y"], "out": ["error"]},
            {"op": "mul", "in": ["error", "error"], "out": ["square"]},
            {"op": "mean", "in": ["square"], "out": ["loss"]},
            {"op": op, "in": ["loss", "w", "b"], "out": ["norm"], "lr": lr},
        ],
        "outputs": ["loss"],
    }


def default_signals():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class WithARegression(InAFolder):
    def setUp(self):
        super().setUp()
        self.graph(**regression())
        save_file(DATA, self.folder / "data.st")
        save_file({"w": np.ones((4, 1), "f4"), "unused": X[0]}, self.folder / "weights.st")

    def read(self, name):
        return (self.folder / name).read_bytes()

    def remove(self, *names):
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def step_of(self, name):
        with safe_open(self.folder / name, "np") as file:
            return int(file.metadata()["plait.step"])

    def wait_for(self, run, name, lines=0):
        path = self.folder / name
        while not (path.exists() and path.read_bytes().count(b"\n") >= lines):
            self.assertIsNone(run.poll())
            time.sleep(0.002)

    def check_like_an_unbroken_run(self, mesh):
        """Goes on from ck, whose log is log."""
        steps = [*TRAIN, *mesh, "--steps", str(self.step_of("ck") + 13)]
        self.plait(*steps, "--save", "whole", "--log", "whole.log", "--overwrite")
        self.plait(*steps, "--save", "ck", "--resume", "ck", "--log", "log")
        self.assertEqual(self.read("ck"), self.read("whole"))
        self.assertEqual(self.read("log"), self.read("whole.log"))
        self.assertEqual(list(self.folder.glob(".plait-*")), [])
        self.remove("ck", "log")


class CutShort(WithARegression):
    def start(self, *arguments):
        run = subprocess.Popen(
            [PLAIT, *arguments],
            cwd=self.folder,
            env=NO_GPUS,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=default_signals,
        )
        self.enterContext(run)
        self.addCleanup(run.kill)
        return run

    def finish(self, run, status):
        errors = run.communicate(timeout=120)[1]
        self.assertEqual(run.returncode, status, errors)
        self.assertIn(f"ck holds step {self.step_of('ck')}", errors)
        return errors

    def test_a_value_that_is_not_finite_is_named_and_spoils_no_file(self):
        weights = self.read("weights.st")
        files = ["--save", "ck", "--save-every", "10", "--log", "log", "--export", "weights.st"]
        for mesh in MESHES:
            for name, value, words in [("x", np.nan, "a NaN"), ("y", -np.inf, "an infinity")]:
                bad = {**DATA, name: DATA[name].copy()}
                bad[name][777, -1] = value
                save_file(bad, self.folder / "bad.st")
                done = self.plait(*TRAIN[:3], "bad.st", *TRAIN[4:], *mesh, *files, status=1)
                self.assertRegex(
                    done.stderr, rf"step 78: .*{name} \(input\) has {words} in row 777; ck holds"
                )
                self.assertEqual((self.step_of("ck"), self.read("weights.st")), (77, weights))
                self.check_like_an_unbroken_run(mesh)

    def test_a_rate_that_diverges_leaves_finite_params(self):
        self.graph(**regression("sgd", lr=50))
        for mesh in MESHES:
            done = self.plait(*TRAIN, *mesh, "--save", "ck", "--export", "new", status=1)
            self.assertIn(f"step {self.step_of('ck') + 1}: norm (sgd)", done.stderr)
            self.assertTrue(
                all(np.isfinite(t).all() for t in load_file(self.folder / "ck").values())
            )
            self.assertFalse((self.folder / "new").exists())
            self.remove("ck")

    def test_a_signal_ends_in_a_checkpoint_however_often_it_comes(self):
        for mesh in MESHES:
            for number in SIGNALS:
                run = self.start(*TRAIN, *mesh, *ENDLESS)
                self.wait_for(run, "log", lines=20)
                run.send_signal(number)
                run.send_signal(number)
                self.assertIn(f"interrupted by {number.name}", self.finish(run, -number))
                self.assertEqual(self.step_of("ck"), self.read("log").count(b"\n") - 1)
                self.check_like_an_unbroken_run(mesh)

    def test_a_data_file_that_changes_ends_in_a_checkpoint_of_the_old_data(self):
        data = self.folder / "data.st"
        save_file({name: -rows for name, rows in DATA.items()}, self.folder / "other.st")

        def overwrite():
            with open(data, "r+b") as file:
                file.write(self.read("other.st"))

        for mesh in MESHES:
            for change in [
                lambda: os.truncate(data, 100),
                lambda: shutil.copyfile(self.folder / "other.st", data),
                overwrite,
            ]:
                run = self.start(*TRAIN, *mesh, *ENDLESS)
                self.wait_for(run, "log", lines=20)
                change()
                self.assertRegex(
                    self.finish(run, 1), "data.st: the file was .* while it was in use"
                )
                save_file(DATA, data)
                self.check_like_an_unbroken_run(mesh)

    def test_weights_that_change_do_not_keep_the_params_from_being_saved(self):
        run = self.start(*TRAIN, *ENDLESS)
        self.wait_for(run, "log", lines=20)
        os.truncate(self.folder / "weights.st", 0)
        run.terminate()
        self.assertIn("unused", self.finish(run, -signal.SIGTERM))
        self.assertLessEqual({"w", "b", "optimiser.w.momentum"}, set(load_file(self.folder / "ck")))

    def test_a_log_that_fails_ends_in_a_checkpoint(self):
        for mesh in MESHES:
            run = self.start(*TRAIN, *mesh, *ENDLESS[:-1], "/dev/stdout")
            self.assertEqual(run.stdout.readline(), "step,loss\n")
            run.stdout.close()
            self.assertEqual(run.wait(timeout=120), 1)
            self.assertIn(f"the log; ck holds step {self.step_of('ck')}", run.stderr.read())
            self.remove("ck")

    def test_a_long_run_saves_by_the_clock(self):
        for mesh in MESHES:
            run = self.start(*TRAIN, *mesh, *ENDLESS, "--save-interval", "0.02")
            self.wait_for(run, "ck")
            run.kill()
            run.wait()
            for debris in self.folder.glob(".plait-*"):
                debris.unlink()
            self.check_like_an_unbroken_run(mesh)

    def test_with_only_an_export_the_checkpoint_goes_beside_it(self):
        save_file(WITH_A_NAN, self.folder / "bad.st")
        for mesh, name in zip(MESHES, ["new.step-77.st", "new.step-77-2.st"], strict=True):
            done = self.plait(
                *TRAIN[:3], "bad.st", *TRAIN[4:], *mesh, "--export", "new.st", status=1
            )
            self.assertIn(f"{name} holds step 77", done.stderr)
            self.assertEqual(self.step_of(name), 77)
        self.assertFalse((self.folder / "new.st").exists())

    def blocked_at_its_log(self, *options):
        """Starts 50 steps, which wait until the function that it returns is called."""
        os.mkfifo(self.folder / "pipe")
        run = self.start(*TRAIN, "--steps", "50", "--log", "pipe", *options)
        self.assertTrue(any("running as" in line for line in run.stderr))

        def finish(status=1):
            self.read("pipe")
            self.remove("pipe")
            self.assertEqual(run.wait(timeout=120), status)
            return run.stderr.read()

        return run, finish

    def test_two_runs_that_save_to_one_name_both_keep_their_work(self):
        for option in ["--save", "--export"]:
            run, finish = self.blocked_at_its_log(option, "ck")
            self.plait(*TRAIN, option, "ck")
            other = self.read("ck")
            self.assertIn(f"the result is in ck.{run.pid}", finish())
            self.assertEqual(self.read("ck"), other)
            self.plait(*TRAIN, "--steps", "50", option, "ck", "--overwrite")
            self.assertEqual(self.read(f"ck.{run.pid}"), self.read("ck"))
            self.remove("ck")

    def test_a_file_that_cannot_be_saved_does_not_cost_another(self):
        for lost, kept in [("--save", "--export"), ("--trace", "-o")]:
            (self.folder / "gone").mkdir()
            _, finish = self.blocked_at_its_log(lost, "gone/file", kept, "kept.safetensors")
            (self.folder / "gone").rmdir()
            self.assertIn("gone/file: cannot write", finish(status=2))
            self.assertTrue(load_file(self.folder / "kept.safetensors"))
            self.remove("kept.safetensors")

    def test_by_default_it_saves_each_minute(self):
        run = self.start(*TRAIN, *ENDLESS)
        self.wait_for(run, "log", lines=20)
        run.send_signal(signal.SIGSTOP)
        self.assertFalse((self.folder / "ck").exists())
        time.sleep(60)
        steps = self.read("log").count(b"\n")
        run.send_signal(signal.SIGCONT)
        self.wait_for(run, "log", lines=steps + 3)
        self.assertAlmostEqual(self.step_of("ck"), steps, delta=1)

    def test_a_disk_with_room_for_only_one_checkpoint_is_refused(self):
        sandbox = ["unshare", "--user", "--map-root-user", "--mount"]
        if not shutil.which("unshare") or subprocess.run([*sandbox, "true"]).returncode != 0:
            self.skipTest("it may not create a mount namespace")
        weights = {"w": np.ones((4, 1), "f4"), "unused": np.zeros(1 << 20, "u1")}
        save_file(weights, self.folder / "weights.st")
        (self.folder / "disk").mkdir()

        def train(room, status):
            script = f'mount -t tmpfs -o size={room} none disk && exec "$@"'
            command = [*sandbox[1:], "sh", "-c", script, "sh", PLAIT, *TRAIN, "--log", "log"]
            saving = ["--save", "disk/ck", "--save-every", "40"]
            environment = {**os.environ, **NO_GPUS}
            return self.plait(*command, *saving, program="unshare", env=environment, status=status)

        self.assertIn("no room for the two checkpoints", train("1500k", status=1).stderr)
        self.assertFalse((self.folder / "log").exists())
        train("2500k", status=0)

    def test_a_lack_of_room_is_found_before_the_first_step(self):
        before = set(self.folder.iterdir())
        for mesh in MESHES:
            for option in ["--save", "--export"]:
                command = [*TRAIN, *mesh, option, "out", "--log", "log"]
                done = self.plait(*command, status=1, preexec_fn=limit(resource.RLIMIT_FSIZE, 99))
                self.assertIn("error: out: cannot write", done.stderr)
                self.assertEqual(set(self.folder.iterdir()), before)


class Slips(WithARegression):
    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def check_refused(self, *cases):
        before = self.contents()
        for arguments, words in cases:
            with self.subTest(arguments):
                self.assertIn(words, self.plait(*arguments, status=2).stderr)
                self.assertEqual(self.contents(), before)

    def test_only_overwrite_lets_a_checkpoint_and_its_log_be_replaced(self):
        for mesh in MESHES:
            files = [*mesh, "--save", "ck.safetensors", "--log", "log"]
            self.plait(*TRAIN, *files, "--steps", "500", "--overwrite")
            shutil.copy(self.folder / "ck.safetensors", self.folder / "other")
            self.check_refused(
                ([*TRAIN, *files, "--steps", "2"], "--resume, or replace it with --overwrite"),
                ([*TRAIN, *files, "--resume", "other"], "--overwrite"),
                ([*TRAIN, *files, "--weights", "ck.safetensors"], "--overwrite"),
                ([*TRAIN, "--save", "log"], "a file is there already"),
                *(
                    ([*TRAIN, option, "ck.safetensors"], "a checkpoint is there already")
                    for option in ["-o", "--export", "--log", "--trace"]
                ),
            )
            self.plait(*TRAIN, *files, "--steps", "2", "--overwrite")
            self.assertEqual(
                (self.step_of("ck.safetensors"), self.read("log").count(b"\n")), (2, 3)
            )

    def test_only_overwrite_or_resuming_lets_an_export_be_replaced(self):
        export = ["--export", "best.safetensors"]
        for steps in ["2", "4"]:
            self.plait(*TRAIN, *export, "--save", "ck", "--resume", "ck", "--steps", steps)
        self.check_refused(
            ([*TRAIN, *export], "an export is there already"),
            ([*TRAIN, "--resume", "ck", "-o", export[1]], "an export is there already"),
        )
        self.plait(*TRAIN, *export, "--weights", export[1])
        self.plait(*TRAIN, *export, "--overwrite")

    def test_only_overwrite_lets_an_export_replace_another_file(self):
        (self.folder / "notes.safetensors").write_text("not an export")
        self.check_refused(([*TRAIN, "--export", "notes.safetensors"], "--overwrite"))
        self.plait(*TRAIN, "--export", "notes.safetensors", "--overwrite")

    def test_the_log_of_another_run_is_kept(self):
        self.plait(*TRAIN, "--steps", "5", "--save", "early")
        self.plait(*TRAIN, "--save", "late", "--log", "log.csv")
        for options, backup in [
            (["--resume", "early", "--save", "branch"], "log.old.csv"),
            (["--save", "fresh"], "log.old-2.csv"),
        ]:
            before = self.read("log.csv")
            done = self.plait(*TRAIN, *options, "--steps", "6", "--log", "log.csv")
            self.assertIn(f"it is kept as {backup}", done.stderr)
            self.assertEqual((self.read(backup), self.read("log.csv").count(b"\n")), (before, 7))

    def test_resuming_with_another_batch_size_goes_on_to_the_last_row(self):
        for size, last in [("20", 75), ("300", 52), ("5", 150)]:
            self.plait(*TRAIN, "--steps", "50", "--save", "ck", "--overwrite")
            for _ in range(2):
                self.plait(*TRAIN[:-1], size, "--resume", "ck", "--save", "ck")
                self.assertEqual(self.step_of("ck"), last)
        save_file({name: rows[:600] for name, rows in DATA.items()}, self.folder / "data.st")
        done = self.plait(*TRAIN, "--resume", "ck", "--steps", "151")
        self.assertIn("trained on 1000 rows, but the files have 600", done.stderr)

    def test_an_import_replaces_only_a_graph_file_that_is_as_it_left_it(self):
        source = {key: value for key, value in regression().items() if key != "weights"}
        self.graph(**{**source, "params": [{**param, "value": 1} for param in source["params"]]})
        command = ["import", "graph.json", "-o", "new.json"]
        for mesh in MESHES:
            self.plait(*command, *mesh)
        text = self.read("new.json")
        self.assertEqual(json.loads(text)["mesh"], [{"name": "dp", "size": 3}])
        for edited in [text.replace(b"0.05", b"0.01"), text + b"// Mine.", self.read("graph.json")]:
            (self.folder / "new.json").write_bytes(edited)
            self.check_refused((command, "--overwrite"))
        self.plait(*command, "--overwrite")
        self.plait("run", "new.json", *TRAIN[2:])

    def test_a_run_that_trains_nothing_keeps_the_step_of_a_checkpoint(self):
        self.plait(*TRAIN, "--steps", "7", "--save", "./ck", "--resume", "ck")
        self.graph(**{**regression(), "nodes": regression()["nodes"][:-1]})
        self.plait(*TRAIN[:4], "--resume", "ck", "--save", "ck")
        self.assertEqual(self.step_of("ck"), 7)

    def test_no_file_that_is_read_is_replaced_under_any_name(self):
        (self.folder / "data.st").rename(self.folder / "d.safetensors")
        (self.folder / "data.st").symlink_to("d.safetensors")
        (self.folder / "hard.safetensors").hardlink_to(self.folder / "d.safetensors")
        (self.folder / "here").symlink_to(".")
        shutil.copy(self.folder / "weights.st", self.folder / "shard.safetensors")
        index = {"weight_map": {"w": "shard.safetensors"}}
        (self.folder / "index.json").write_text(json.dumps(index))
        np.save(self.folder / "loss.npy", X)
        np.save(self.folder / "y.npy", DATA["y"])
        self.check_refused(
            *(
                ([*TRAIN, "--weights", "index.json", option, name], "both name")
                for option in ["-o", "--log", "--trace", "--save", "--export"]
                for name in ["here/d.safetensors", "hard.safetensors", "shard.safetensors"]
            ),
            ([*TRAIN[:2], "-i", "x=loss.npy", "-i", "y.npy", "-o", "."], "-i and -o both name"),
            (["plan", *TRAIN[1:4], "--svg", "graph.json"], "the graph and --svg both name"),
            (["plan", *TRAIN[1:4], "--svg", "d.safetensors"], "-i and --svg both name"),
        )

    def test_weights_are_never_rewritten_at_the_far_end_of_a_link(self):
        link, blob = self.folder / "weights.st", self.folder / "blob"
        link.rename(blob)
        original = self.read("blob")
        for mesh in MESHES:
            for option in ["--export", "--save"]:
                link.symlink_to("blob")
                self.check_refused(([*TRAIN, *mesh, option, "blob"], "through the link weights.st"))
                self.plait(*TRAIN, *mesh, option, "weights.st")
                self.assertEqual(self.read("blob"), original)
                self.assertLess(load_file(link)["w"][1, 0], -1)
                link.unlink()

    def test_weights_in_a_linked_folder_are_replaced_only_with_overwrite(self):
        (self.folder / "model").symlink_to(".")
        command = [*TRAIN, "--weights", "model/weights.st", "--export", "model/weights.st"]
        self.check_refused((command, "through a link to a folder"))
        self.plait(*command, "--overwrite")
        self.assertLess(load_file(self.folder / "weights.st")["w"][1, 0], -1)

    def test_a_checkpoint_may_live_at_the_far_end_of_a_link(self):
        self.plait(*TRAIN, "--steps", "2", "--save", "far")
        (self.folder / "ck").symlink_to("far")
        self.plait(*TRAIN, "--steps", "5", "--save", "ck", "--resume", "ck")
        self.assertEqual(self.step_of("far"), 5)

    def test_an_option_that_could_have_no_effect_is_refused(self):
        save_file({"z": X}, self.folder / "z.st")
        save_file({**DATA, "b": X[0, :1]}, self.folder / "b.st")
        plan = ["plan", *TRAIN[1:4]]
        self.check_refused(
            ([*TRAIN, "--export", "x.onnx"], "is not from an ONNX file"),
            ([*TRAIN, "--save", "x.npz"], "safetensors file, not .npz"),
            ([*TRAIN, "-i", "z.st"], 'none of its tensors, such as "z"'),
            ([*plan, "--weights", "none.st"], "none.st: cannot open"),
            ([*TRAIN[:3], "b.st"], '"b" is a param, which -i does not set'),
            ([*TRAIN, "--devices", "cpu,cpu"], "2 devices are named"),
            ([*plan, "--json", "--instructions"], "excludes"),
            ([*plan, "--max-memory", "1000"], "past the memory limit"),
            (["import", "graph.json", "-o", "new.json", "--dim", "n=2"], "requires --auto-shard"),
        )

    def test_an_option_that_the_result_does_not_need_gets_a_warning(self):
        gpu = [["--tf32"], ["--transport", "nccl"], ["--cuda-graph", "on"], ["--sm-margin", "1,1"]]
        plain = self.plait(*TRAIN)
        self.assertNotIn("warning", plain.stderr)
        done = self.plait(*TRAIN, *(word for option in gpu for word in option))
        self.assertEqual(done.stdout, plain.stdout)
        for flag, *_ in gpu:
            self.assertIn(f"{flag} has no effect: no device is a GPU", done.stderr)
        for option in [["--timeout", "1"], ["--random", "1"], ["--weights", "weights.st"]]:
            done = self.plait("plan", *TRAIN[1:4], *option)
            self.assertIn(f"{option[0]} has no effect: a plan runs nothing", done.stderr)
        self.graph(**{**regression(), "nodes": regression()["nodes"][:-1]})
        for option in ["--save-every", "--save-interval"]:
            done = self.plait(*TRAIN[:4], "--save", "ck", "--overwrite", option, "1")
            self.assertIn(f"{option} has no effect: the graph updates no param", done.stderr)

    def test_params_that_the_given_weights_do_not_set_are_named(self):
        command = [*TRAIN, "--weights", "weights.st", "--save", "ck", "--resume", "ck"]
        done = self.plait(*command, "--steps", "2")
        self.assertIn("has 1 of the 2 params; these keep the values in the graph: b", done.stderr)
        done = self.plait(*command, "--steps", "4")
        self.assertIn("params come from --resume ck, not from --weights weights.st", done.stderr)
        self.assertNotIn("warning", self.plait(*TRAIN, "--weights", "ck").stderr)

    def test_a_log_that_an_editor_saved_keeps_its_rows(self):
        self.plait(*TRAIN, "--steps", "2", "--save", "ck")
        for old, kept in [
            (b"\xef\xbb\xbfstep,loss\r\n1,5\r\n2,4\r\n3,3\r\n", b"\r\n1,5\r\n2,4\r\n"),
            (b"step,loss\n1,5\n\n2,4", b"\n1,5\n\n2,4\n"),
            (b"step,loss\n1,5\n2,4\n3", b"\n1,5\n2,4\n"),
            (b"step,l", b"\n"),
        ]:
            (self.folder / "log").write_bytes(old)
            self.plait(*TRAIN, "--steps", "3", "--resume", "ck", "--log", "log")
            self.assertRegex(self.read("log"), b"step,loss" + kept + rb"3,[\d.]+\n$")

    def test_stop_at_nan_names_a_nan_that_was_fed_to_inference(self):
        self.graph(**{**regression(), "nodes": regression()["nodes"][:2], "outputs": ["guess"]})
        self.plait(*TRAIN, "--stop-at-nan")
        save_file(WITH_A_NAN, self.folder / "data.st")
        for mesh in MESHES:
            for command in [TRAIN, TRAIN[:4]]:
                done = self.plait(*command, *mesh, "--stop-at-nan", "-o", "out", status=1)
                self.assertIn("x (input) has a NaN in row 777", done.stderr)
        self.assertFalse((self.folder / "out").exists())

    def test_trained_params_win_over_values_in_the_graph(self):
        for mesh in MESHES:
            self.plait(*TRAIN, *mesh, "--save", "ck", "--export", "tuned", "--overwrite")
            tuned = load_file(self.folder / "tuned")
            want = np.mean((X @ tuned["w"] + tuned["b"] - DATA["y"]) ** 2)
            self.assertGreater(tuned["b"][0], 2)
            for weights in ["ck", "tuned"]:
                self.plait(*TRAIN[:4], *mesh, "--weights", weights, "-o", "out")
                np.testing.assert_allclose(np.load(self.folder / "out/loss.npy"), want, 1e-4)
                self.plait("check", *TRAIN[1:4], *mesh, "--weights", weights)
