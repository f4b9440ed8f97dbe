"""Meshes that span processes, under mpirun. All traffic stays on loopback or in new namespaces."""

import os
import re
import shutil
import signal
import subprocess
import time
import unittest

import numpy as np
from cli_test import PLAIT
from losing_work_test import DATA, ENDLESS, WITH_A_NAN, WithARegression
from losing_work_test import TRAIN as FIT
from safetensors.numpy import load_file, save_file
from training_test import CLASSIFIER, ROWS, TRAIN, W, WithAClassifier, X

MPIRUN = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "pml",
    "ob1",
]
LOOPBACK = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
RUN = ["run", "graph.json", "-i", "data.safetensors", "-o", "out.safetensors", "--mesh", "dp=3"]
PLAIT_MPI = [str(PLAIT), "--mpi"]
# A rank leaves its process id in a file.
RANK = 'echo $$ > "pid$OMPI_COMM_WORLD_RANK"; exec "$@"'


@unittest.skipUnless(
    shutil.which("mpirun") and (PLAIT.parent / "comm/libplait-mpi.so").exists(), "it needs MPI"
)
class UnderMpirun(WithAClassifier):
    def start(self, *commands, launcher=(*MPIRUN, *LOOPBACK)):
        """Takes one command for each rank."""
        ranks = [word for c in commands for word in [":", "-n", "1", "sh", "-c", RANK, "sh", *c]]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        job = subprocess.Popen([*launcher, *ranks[1:]], cwd=self.folder, env=ENVIRONMENT, **pipes)
        self.addCleanup(
            lambda: (job.terminate(), job.communicate()) if job.poll() is None else None
        )
        return job

    def finish(self, job, status=0):
        out, errors = job.communicate(timeout=300)
        if status is None:
            self.assertNotEqual(job.returncode, 0, errors)
        else:
            self.assertEqual(job.returncode, status, errors)
        return out, errors

    def together(self, *arguments, status=0):
        return self.finish(self.start(*([*PLAIT_MPI, *a] for a in arguments)), status)

    def peaks_mib(self, *arguments):
        """Returns the output of two ranks, and the peak resident memory of each."""
        peak = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
            "sys.stdout.write(f'peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}\\n')"
        )
        out, _ = self.finish(self.start(*[["python", "-c", peak, *PLAIT_MPI, *arguments]] * 2))
        return out, [int(kibibytes) >> 10 for kibibytes in re.findall(r"peak (\d+)", out)]

    def check_logits(self):
        got = load_file(self.folder / "out.safetensors")["logits"]
        np.testing.assert_allclose(got, X @ W, atol=1e-5)


class Running(UnderMpirun):
    def test_python_sessions_share_a_mesh(self):
        program = """if True:
            import plait
            processes, graph = plait.Processes.start(), plait.Graph()
            graph.output("sum", plait.sum(graph.input("x", "f32", ["n"])))
            session = plait.Session(graph, mesh={"dp": 2}, processes=processes)
            # Each rank reads only its own half.
            assert session.run({"x": [[1, 99], [99, 2]][processes.rank]})["sum"] == 3
            processes.leave()"""
        self.finish(self.start(*[["python", "-c", program]] * 2))

    def test_the_first_writes_the_results_and_a_spare_process_idles(self):
        for count in [2, 4]:
            out, _ = self.together(*[[*RUN, "--shard", "w=dp:1"]] * count)
            self.assertEqual(out.count("logits"), 1)
            self.check_logits()

    def test_bench_and_check(self):
        job = ["graph.json", "-i", "data.safetensors"]
        self.assertEqual(self.together(*[["bench", *job, "--json"]] * 2)[0].count("median_ms"), 1)
        self.assertIn("2 passed, 0 unsure, 0 failed", self.together(*[["check", *job]] * 2)[0])

    def test_fully_sharded_micro_batches_end_where_whole_batches_do(self):
        self.optimise("sgd", lr=0.01, momentum=0.9)
        self.plait(*TRAIN, "--steps", "4", "--save", "one.st")
        options = ["--micro-batch", "2", "--fully-shard", "--steps", "4", "--save", "two.st"]
        self.together(*[[*TRAIN, *options]] * 2)
        got, want = (load_file(self.folder / name) for name in ["two.st", "one.st"])
        for name in ["w", "optimiser.w.momentum"]:
            np.testing.assert_allclose(got[name], want[name], atol=1e-5)

    def test_training_ends_where_one_process_does(self):
        self.optimise("sgd", lr=0.01, momentum=0.9, state_placement={"dp": {"shard": 0}})
        command = [*TRAIN, "--steps", "5", "--shuffle", "1", "--validate", "data.safetensors"]
        self.plait(*command, "--save", "one.st", "--log", "one.csv")
        self.together(*[[*command, "--save", "two.st", "--log", "two.csv"]] * 2)
        logs = [np.genfromtxt(self.folder / name, delimiter=",") for name in ["one.csv", "two.csv"]]
        np.testing.assert_allclose(*logs, 1e-5)
        got = load_file(self.folder / "two.st")
        for name, want in load_file(self.folder / "one.st").items():
            np.testing.assert_allclose(got[name], want, atol=1e-6)

    def test_each_process_reads_only_its_own_shards(self):
        names = [f"v{i}" for i in range(16)]
        save_file(dict.fromkeys(names, np.ones((4, 1 << 20), "f4")), self.folder / "large.st")
        halves = {"dtype": "f32", "shape": [4, 1 << 20], "placement": {"dp": {"shard": 0}}}
        self.graph(
            mesh=CLASSIFIER["mesh"],
            weights="large.st",
            inputs=[{"name": name, **halves} for name in names[:8]],
            params=[{"name": name, **halves} for name in names[8:]],
            nodes=[{"op": "sum", "in": [name], "out": [f"sum.{name}"]} for name in names],
            outputs=[f"sum.{name}" for name in names],
        )
        out, peaks = self.peaks_mib("run", "graph.json", "-i", "large.st")
        self.assertEqual(out.count("4.1943e+06"), 16)
        self.assertEqual([128 < peak < 200 for peak in peaks], [True, True], peaks)

    def test_each_process_reads_only_its_own_rows_of_a_batch(self):
        np.save(self.folder / "x.npy", np.ones((8, 1 << 23), "f4"))
        rows = {"name": "x", "dtype": "f32", "shape": ["n", 1 << 23], "placement": ROWS}
        total = {"op": "sum", "in": ["x"], "out": ["y"], "axes": [1]}
        self.graph(mesh=CLASSIFIER["mesh"], inputs=[rows], nodes=[total], outputs=["y"])
        out, peaks = self.peaks_mib("run", "graph.json", "-i", "x.npy", "--batch", "4")
        self.assertIn("min 8.38861e+06", out)
        self.assertEqual([64 < peak < 128 for peak in peaks], [True, True], peaks)

    def test_files_that_are_truncated_once_the_work_has_begun_change_nothing(self):
        command = [*PLAIT_MPI, "bench", "graph.json", "-i", "data.safetensors", "--runs", "5000"]
        job = self.start(command, command)
        self.assertTrue(any("running as" in line for line in job.stderr))
        for name in ["data.safetensors", "weights.safetensors"]:
            os.truncate(self.folder / name, 0)
        self.assertIn("5000 runs", self.finish(job)[0])

    @unittest.skipUnless(os.sysconf("SC_PHYS_PAGES") > 4 << 20, "it needs 16 GiB")
    def test_a_message_of_over_2_gib_arrives(self):
        count = (1 << 28) + 5
        self.graph(
            mesh=CLASSIFIER["mesh"],
            nodes=[
                {"op": "arange", "stop": 2, "out": ["two"]},
                {"op": "reshape", "in": ["two"], "out": ["column"], "shape": [2, 1]},
                {"op": "copy", "in": ["column"], "out": ["here"], "device": 1},
                {"op": "arange", "stop": count // 2 + 1, "out": ["steps"]},
                {"op": "add", "in": ["steps", "here"], "out": ["large"]},
                {"op": "copy", "in": ["large"], "out": ["there"], "device": 0},
                {"op": "sum", "in": ["there"], "out": ["total"]},
            ],
            outputs=["total"],
        )
        self.together(*[["run", "graph.json", "-o", "out.safetensors"]] * 2)
        self.assertEqual(load_file(self.folder / "out.safetensors")["total"], (count // 2 + 1) ** 2)

    def test_a_host_program_gives_its_own_communicator_and_pieces(self):
        out, _ = self.finish(self.start(*[[str(PLAIT.parent / "examples/example-processes")]] * 2))
        self.assertEqual(sorted(out.splitlines()), ["rank 0: 1.05261", "rank 1: 0.525648 1.38734"])

    def test_the_c_api_joins_the_processes(self):
        self.finish(self.start(*[[str(PLAIT.parent / "tests/plait-tests"), "[mpirun]"]] * 2))

    def test_plait_starts_without_mpi(self):
        self.assertNotIn("libmpi", subprocess.check_output(["ldd", PLAIT], text=True))

    def test_three_hosts_meet_over_tcp(self):
        """Each rank has a namespace, inside one for the test. mpirun is reached over the bridge."""
        sandbox = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
        setup = (
            "mount -t tmpfs none /run && ip link set lo up && ip link add hub type bridge && "
            "ip addr add 10.9.0.9/24 dev hub && ip link set hub up && for i in 1 2 3; do "
            "ip netns add h$i && ip link add p$i type veth peer name eth0 netns h$i && "
            "ip link set p$i master hub up && ip -n h$i addr add 10.9.0.$i/24 dev eth0 && "
            "ip -n h$i link set eth0 up && ip -n h$i link set lo up || exit; done"
        )
        if not (shutil.which("unshare") and shutil.which("ip")):
            self.skipTest("it needs unshare and ip")
        trial = subprocess.run([*sandbox, "sh", "-c", setup], capture_output=True, text=True)
        if trial.returncode != 0:
            self.skipTest(f"it may not create network namespaces: {trial.stderr}")
        script = (
            f"{setup}; export PMIX_MCA_ptl_tcp_remote_connections=1; "
            'PMIX_MCA_ptl_tcp_if_include=hub "$@" && cat /proc/net/dev'
        )
        tcp = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "10.9.0.0/24"]
        run = [*PLAIT_MPI, *RUN, "--shard", "w=dp:1"]
        ranks = [["ip", "netns", "exec", f"h{i}", *run] for i in [1, 2, 3]]
        job = self.start(*ranks, launcher=[*sandbox, "sh", "-c", script, "sh", *MPIRUN, *tcp])
        out, _ = self.finish(job)
        self.check_logits()
        sent = [int(count) for count in re.findall(r"p\d: +(\d+)", out)]
        self.assertEqual([count > X.nbytes // 3 for count in sent], [True] * 3, out)


class KeepingWork(WithARegression, UnderMpirun):
    MESH = ("--mesh", "dp=2")

    def test_a_signal_to_one_rank_or_a_truncated_file_ends_in_a_checkpoint(self):
        for harm, words in [
            (lambda: os.kill(int(self.read("pid1")), signal.SIGTERM), "interrupted by SIGTERM"),
            (lambda: os.truncate(self.folder / "data.st", 100), "while it was in use"),
        ]:
            job = self.start(*[[*PLAIT_MPI, *FIT, *self.MESH, *ENDLESS]] * 2)
            self.wait_for(job, "log", lines=20)
            harm()
            errors = self.finish(job, status=None)[1]
            self.assertRegex(errors, f"{words}; ck holds step {self.step_of('ck')}")
            save_file(DATA, self.folder / "data.st")
            self.check_like_an_unbroken_run(self.MESH)

    def test_a_nan_that_only_one_rank_reads_is_named(self):
        save_file(WITH_A_NAN, self.folder / "data.st")
        _, errors = self.together(*[[*FIT, *self.MESH, "--save", "ck"]] * 2, status=1)
        self.assertEqual(errors.count("x (input) has a NaN in row 777; ck holds step 77"), 2)

    def test_ranks_on_their_own_disks_must_start_from_the_same_place(self):
        self.plait(*FIT, "--steps", "5", "--save", "ck")
        before = self.read("ck")
        (self.folder / "disk").mkdir()
        for name in ["graph.json", "weights.st", "data.st"]:
            shutil.copy(self.folder / name, self.folder / "disk")
        command = [*PLAIT_MPI, *FIT, *self.MESH, "--steps", "9", "--save", "ck", "--resume", "ck"]

        def check_refused(words):
            errors = self.finish(self.start(command, ["env", "-C", "disk", *command]), status=2)[1]
            self.assertEqual(errors.count(words), 2, errors)
            self.assertEqual(self.read("ck"), before)

        check_refused("rank 0 has a checkpoint, but rank 1 has no checkpoint")
        tensors = load_file(self.folder / "ck")
        save_file(tensors, self.folder / "disk/ck", {"plait.step": "4", "plait.row": "40"})
        check_refused("step of their checkpoints: rank 0 has 5, but rank 1 has 4")
        shutil.copy(self.folder / "ck", self.folder / "disk")
        save_file({name: rows[:990] for name, rows in DATA.items()}, self.folder / "disk/data.st")
        check_refused("rows of their data: rank 0 has 1000, but rank 1 has 990")


class Failing(UnderMpirun):
    def setUp(self):
        super().setUp()
        (self.folder / "out.safetensors").write_text("old")

    def tearDown(self):
        self.assertEqual(self.read("out.safetensors"), b"old")

    def test_each_hears_what_differs(self):
        other = (self.folder / "graph.json").read_text()
        (self.folder / "dtype.json").write_text(other.replace('"i64"', '"i32"'))
        (self.folder / "nodes.json").write_text(
            other.replace('"cross_entropy"', '"cross_entropy", "reduction": "none"')
        )
        save_file({"x": X[:4], "labels": np.zeros(4, "i8")}, self.folder / "four.st")
        for old, new, words in [
            ("dp=3", "dp=4", "meshes: rank 0 has {dp=3}, but rank 2 has {dp=4}"),
            ("graph.json", "dtype.json", "labels i32"),
            ("graph.json", "nodes.json", "differ in their graphs' nodes"),
            (
                "data.safetensors",
                "four.st",
                "shape of x: rank 0 has [10, 300], but rank 2 has [4, 300]",
            ),
            ("data.safetensors", "none.st", "none.st: cannot open"),
        ]:
            odd = [new if word == old else word for word in RUN]
            self.assertEqual(self.together(RUN, RUN, odd, status=2)[1].count(words), 3, words)

    def test_random_values_must_have_one_seed(self):
        command = ["run", "graph.json", "--dim", "batch=4", "--random"]
        _, errors = self.together([*command, "1"], [*command, "2"], status=2)
        self.assertEqual(errors.count("--random: rank 0 has 1, but rank 1 has 2"), 2)

    def test_bad_data_in_one_shard_reaches_all(self):
        save_file({"x": X, "labels": np.arange(10) * 23}, self.folder / "data.safetensors")
        _, errors = self.together(RUN, RUN, RUN, status=2)
        self.assertEqual(errors.count("rank 2: loss (cross_entropy)"), 3)

    def signal_rank_2(self, number):
        endless = [
            *PLAIT_MPI,
            *RUN,
            *["--shard", "w=dp:1", "--steps", "99999999", "--timeout", "3", "--log", "log"],
        ]
        job = self.start(endless, endless, endless)
        while job.poll() is None and not (self.folder / "log").exists():
            time.sleep(0.01)
        os.kill(int(self.read("pid2")), number)
        return self.finish(job, status=None)[1]

    def test_a_rank_that_stalls_is_named(self):
        self.assertIn("rank 2 did not answer", self.signal_rank_2(signal.SIGSTOP))

    def test_a_rank_that_waits_long_says_whom_for(self):
        endless = [*PLAIT_MPI, *RUN, "--shard", "w=dp:1", "--steps", "99999999", "--log", "log"]
        job = self.start(endless, endless)
        while job.poll() is None and not (self.folder / "log").exists():
            time.sleep(0.01)
        stalled = int(self.read("pid1"))
        os.kill(stalled, signal.SIGSTOP)
        warning = next((line for line in job.stderr if "has waited" in line), "")
        os.kill(stalled, signal.SIGKILL)
        self.finish(job, status=None)
        self.assertRegex(warning, r"warning: rank 0 has waited [\d.]+ s for rank 1")

    def test_a_rank_that_dies_ends_the_job(self):
        # Over TCP, mpirun may first hear from a rank that has lost its socket to the dead one.
        self.assertRegex(self.signal_rank_2(signal.SIGKILL), r"rank \d")

    def test_a_rank_that_starts_mpi_but_never_arrives_is_named(self):
        command = [*PLAIT_MPI, *RUN, "--timeout", "2"]
        start = (
            "import ctypes, time; ctypes.CDLL('libmpi.so').MPI_Init(None, None); time.sleep(200)"
        )
        late = ["python", "-c", start]
        self.assertIn(
            "rank 2 did not answer", self.finish(self.start(command, command, late), None)[1]
        )

    def test_a_rank_that_never_starts_mpi_ends_the_job(self):
        command = [*PLAIT_MPI, *RUN, "--timeout", "1"]
        _, errors = self.finish(self.start(command, ["sleep", "200"]), status=None)
        self.assertIn("MPI has not started in time", errors)
