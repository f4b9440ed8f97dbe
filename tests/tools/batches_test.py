"""--batch gives the result of one whole run, or refuses, and holds only a batch in memory."""

import resource
import signal
import subprocess
import sys

import numpy as np
from cli_test import NO_GPUS, PLAIT, InAFolder
from files_test import limit
from losing_work_test import default_signals
from program import depends_on_memory_use
from safetensors.numpy import load_file, save_file

A = np.arange(15, dtype="f4").reshape(5, 3) / 4
B = A[::-1] ** 2
RUN = ["run", "graph.json", "-i", "data.st"]
MESHES = [[], ["--mesh", "dp=2", "--shard", "a=dp:0"]]


def node(op, reads, name, **attributes):
    return {"op": op, "in": reads.split(), "out": [name], **attributes}


class WithRows(InAFolder):
    def define(self, nodes, first=("n", "n"), data=(A, B), outputs=("y",), **fields):
        shapes = [[dim, *rows.shape[1:]] for dim, rows in zip(first, data, strict=True)]
        inputs = [
            {"name": n, "dtype": "f32", "shape": s} for n, s in zip("ab", shapes, strict=True)
        ]
        self.graph(inputs=inputs, nodes=nodes, outputs=outputs, **fields)
        save_file(dict(zip("ab", data, strict=True)), self.folder / "data.st")

    def check(self, want, sizes=(1, 2)):
        for size, mesh in [*((size, MESHES[0]) for size in sizes), (sizes[-1], MESHES[1])]:
            self.plait(*RUN, *mesh, "--batch", str(size), "-o", "out.safetensors")
            got = load_file(self.folder / "out.safetensors")["y"]
            np.testing.assert_allclose(got, np.asarray(want, "f4"), 1e-6, strict=True)


class Joining(WithRows):
    def test_batch_dims_of_different_names_are_walked_together(self):
        self.define([node("add", "a b", "y")], first=("a_0", "b_0"))
        self.check(A + B)

    def test_training_walks_them_together_too(self):
        nodes = [node("sub", "a b", "d"), node("sum", "d", "y"), node("add", "p y", "next")]
        total = {"name": "p", "dtype": "f32", "shape": [], "value": 0}
        self.define(nodes, first=("a_0", "b_0"), params=[total], updates={"p": "next"})
        self.plait(*RUN, "--batch", "1", "--save", "ck")
        self.assertEqual(load_file(self.folder / "ck")["p"], (A - B).sum())

    def test_a_table_that_happens_to_be_as_long_stays_whole(self):
        self.define([node("matmul", "a b", "y", transpose_b=True)], first=("queries", "keys"))
        self.check(A @ B.T)

    def test_outputs_are_joined_along_the_axis_that_has_the_rows(self):
        self.define([node("transpose", "a", "y", perm=[1, 0])])
        self.check(A.T, sizes=(1, 3, 2))
        self.plait(*RUN, "--batch", "2", "-o", "folder")
        np.testing.assert_array_equal(np.load(self.folder / "folder/y.npy"), A.T)

    def test_the_summary_is_that_of_a_whole_run(self):
        for data in [(A, B), (A[:2], B[:2])]:
            self.define([node("transpose", "a", "y", perm=[1, 0])], data=data)
            self.assertEqual(self.plait(*RUN, "--batch", "1").stdout, self.plait(*RUN).stdout)

    def test_rows_are_followed_through_reshapes_broadcasts_and_gradients(self):
        flat = [node("transpose", "a", "t", perm=[1, 0]), node("reshape", "t", "f", shape=[-1])]
        ones = [node("constant", "", "one", value=1), node("expand", "one", "e", shape=["n", 1])]
        slope = {"op": "grad", "of": ["ab"], "wrt": ["a"], "seed": ["b"], "out": ["y"]}
        for nodes, want in [
            ([node("reshape", "a", "y", shape=[-1])], A.ravel()),
            ([*flat, node("neg", "f", "g"), node("reshape", "g", "y", shape=[3, "n"])], -A.T),
            ([*ones, node("concat", "e a", "y", axis=1)], np.c_[np.ones(5), A]),
            ([node("slice", "a", "y", axis=1, start=1)], A[:, 1:]),
            ([node("mul", "a b", "ab"), slope], B * B),
            ([node("constant", "", "y", value=[1, 2])], [1, 2]),
        ]:
            with self.subTest(nodes):
                self.define(nodes)
                self.check(want)

    def test_rows_may_be_numbered_to_look_up_their_own_elements_but_no_others(self):
        def pick(column):
            return [
                node("arange", "", "i", stop="n"),
                node("constant", "", "width", value=3, dtype="i64"),
                node("constant", "", "column", value=column, dtype="i64"),
                node("mul", "i width", "start"),
                node("add", "start column", "ids"),
                node("reshape", "a", "flat", shape=[-1]),
                node("gather", "flat ids", "y"),
            ]

        self.define(pick(2))
        self.check(A[:, 2])
        pairs = [
            node("arange", "", "i", stop="n"),
            node("reshape", "i", "row", shape=["n", 1]),
            node("cast", "b", "other", dtype="i64"),
            node("concat", "other row", "both", axis=1),
        ]
        own, another = (node("slice", "both", "ids", axis=1, start=k, stop=k + 1) for k in [3, 2])
        self.define([*pairs, own, node("gather", "a ids", "y")])
        self.check(A[:, None])
        for nodes in [
            pick(3),
            pick(-1),
            [*pairs, another, node("gather", "a ids", "y")],
            [*pairs, node("add", "row row", "y")],
            [*pairs, node("constant", "", "t", value=[5, 4, 3, 2, 1]), node("gather", "t i", "y")],
        ]:
            self.define(nodes)
            self.assertIn("i (arange)", self.plait(*RUN, "--batch", "2", status=2).stderr)

    def test_a_graph_made_for_some_rows_gets_so_many_at_a_time(self):
        self.define([node("transpose", "a", "y", perm=[1, 0])], (2, 2), (A[:4], B[:4]))
        self.check(A[:4].T, sizes=[2])
        self.define([node("add", "a b", "c"), node("sum", "c", "y")], first=(1, "n"))
        self.check((A + B).sum(1), sizes=[1])

    def test_a_graph_made_for_two_rows_that_indexes_them_is_refused(self):
        columns = np.array([[2], [0], [1], [2]], "f4")
        numbered = node("arange", "", "i", stop=2)
        listed = node("constant", "", "i", value=[0, 1], dtype="i64")
        pick = [
            node("constant", "", "width", value=3, dtype="i64"),
            node("mul", "i width", "start"),
            node("reshape", "b", "row", shape=[2]),
            node("cast", "row", "column", dtype="i64"),
            node("add", "start column", "ids"),
            node("reshape", "a", "flat", shape=[6]),
            node("gather", "flat ids", "y"),
        ]
        swap = [node("constant", "", "i", value=[1, 0], dtype="i64"), node("gather", "a i", "y")]
        for nodes in [[numbered, *pick], [listed, *pick], swap]:
            self.define(nodes, (2, 2), (A[:4], columns))
            done = self.plait(*RUN, "--batch", "2", "-o", "out", status=2)
            self.assertIn("would not give the result of one whole run", done.stderr)

    def test_a_bound_that_no_batch_reaches_changes_nothing(self):
        self.define([node("slice", "a", "y", axis=0, stop=6)])
        self.check(A)
        self.define([node("reshape", "a", "y", shape=["=max(1,n)*min(1,n)", 3])])
        self.check(A)

    def test_rows_that_interact_are_refused(self):
        count = [node("size", "", "n", dim="n"), node("cast", "n", "f", dtype="f32")]
        index = [node("arange", "", "i", stop="n", dtype="f32"), node("sum", "a", "s", axes=[1])]
        scale = node("constant", "", "scale", value=1)
        turned = node("transpose", "a", "t", perm=[1, 0])
        for nodes, culprit in [
            ([node("mean", "a", "m", axes=[0]), node("sub", "a m", "y")], "m (mean)"),
            ([node("sum", "a", "y")], "y (sum)"),
            ([node("matmul", "a b", "y", transpose_b=True)], "y (matmul)"),
            ([turned, node("softmax", "t", "y")], "y (softmax)"),
            ([node("softmax", "a", "y", causal="top_left")], "y (softmax)"),
            ([scale, node("clip_loss", "a b scale", "y", reduction="none")], "y (clip_loss)"),
            ([node("concat", "a b", "y", axis=0)], "y (concat)"),
            ([node("slice", "a", "y", axis=0, start=1)], "y (slice)"),
            ([node("reshape", "a", "y", shape=[3, "n"])], "y (reshape)"),
            ([turned, node("reshape", "t", "y", shape=[-1])], "y (reshape)"),
            ([*count, node("div", "a f", "y")], "n (size)"),
            ([*index, node("add", "s i", "y")], "i (arange)"),
            ([node("slice", "a", "y", axis=1, stop="=min(n,3)")], "y (slice)"),
            ([node("slice", "a", "y", axis=0, stop=2)], "y (slice)"),
            ([count[0] | {"dim": "=min(n,2)"}, count[1], node("div", "a f", "y")], "n (size)"),
        ]:
            self.define(nodes)
            for mesh in MESHES:
                done = self.plait(*RUN, *mesh, "--batch", "2", "-o", "out", status=2)
                self.assertIn(f"one whole run, since {culprit}", done.stderr)
            self.plait(*RUN, "--batch", "5")
        self.assertFalse((self.folder / "out").exists())

    def test_rows_that_would_be_broadcast_or_repeated_are_refused(self):
        self.define([node("add", "a b", "y")], first=("n", 5))
        self.assertIn("any number of rows", self.plait(*RUN, "--batch", "1", status=2).stderr)
        self.define([node("add", "a b", "y")])
        done = self.plait(*RUN, "--batch", "2", "--steps", "4", status=2)
        self.assertIn("would repeat rows", done.stderr)

    def test_every_kind_of_file_and_random_rows_are_walked_alike(self):
        cube = np.arange(30, dtype="f4").reshape(5, 3, 2)
        self.define([node("add", "a b", "y")], data=(cube, cube))
        np.save(self.folder / "a.npy", np.asfortranarray(cube.astype(">f8")))
        np.savez_compressed(self.folder / "b.npz", b=cube**2)
        command = [*RUN[:2], "-i", "a.npy", "-o", "out"]
        self.plait(*command, "-i", "b.npz", "--batch", "2")
        np.testing.assert_array_equal(np.load(self.folder / "out/y.npy"), cube + cube**2)
        self.plait(*command, "--random", "1")
        whole = np.load(self.folder / "out/y.npy")
        self.plait(*command, "--random", "1", "--batch", "2")
        np.testing.assert_array_equal(np.load(self.folder / "out/y.npy"), whole)

    def test_a_folder_takes_more_outputs_than_files_may_be_open(self):
        self.define([], outputs=[{"name": f"y{i}", "var": "a"} for i in range(120)])
        few = limit(resource.RLIMIT_NOFILE, 100)
        self.plait(*RUN, "--batch", "2", "-o", "out", preexec_fn=few)
        for i in range(120):
            np.testing.assert_array_equal(np.load(self.folder / f"out/y{i}.npy"), A)

    def test_ctrl_c_leaves_no_part_of_the_outputs(self):
        rows = np.zeros((100_000, 1), "f4")
        self.define([node("add", "a b", "y")], data=(rows, rows))
        before = set(self.folder.iterdir())
        # The log fills its pipe, so the run cannot end before the signal comes.
        with subprocess.Popen(
            [PLAIT, *RUN, "--batch", "1", "-o", "out", "--log", "/dev/stdout"],
            cwd=self.folder,
            env=NO_GPUS,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=default_signals,
        ) as run:
            while run.stdout.readline() not in (b"3\n", b""):
                pass
            run.send_signal(signal.SIGINT)
            run.communicate()
        self.assertEqual((run.returncode, set(self.folder.iterdir())), (-signal.SIGINT, before))


@depends_on_memory_use
class Growth(WithRows):
    def peak_mib(self, *arguments):
        # A child starts with its parent's peak, so a small one stands in between.
        script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
        )
        done = self.plait("-c", script, PLAIT, *arguments, "--threads", "2", program=sys.executable)
        return int(done.stdout.split()[-1])

    def test_outputs_larger_than_the_memory_limit_are_streamed(self):
        column = np.arange(2048, dtype="f4")[:, None]
        self.define([node("expand", "a", "y", shape=["n", 16384])], data=(column, column))
        for mesh, out in zip(MESHES, ["out.safetensors", "out"], strict=True):
            options = ["--batch", "32", "--max-memory", "64MiB", "-o", out]
            self.assertLess(self.peak_mib(*RUN, *mesh, *options), 64)
        for got in (
            load_file(self.folder / "out.safetensors")["y"],
            np.load(self.folder / "out/y.npy"),
        ):
            self.assertEqual(got.shape, (2048, 16384))
            self.assertTrue((got == column).all())

    def test_memory_grows_linearly_with_the_inputs_of_one_file(self):
        def peak(count, mesh):
            names = [f"a{i}" for i in range(count)]
            self.graph(
                inputs=[{"name": n, "dtype": "f32", "shape": [3]} for n in names], outputs=names
            )
            save_file(dict.fromkeys(names, A[0]), self.folder / "data.st")
            return self.peak_mib(*RUN, *mesh)

        for mesh in [[], ["--mesh", "dp=2", "--shard", "a*=dp:0"]]:
            self.assertLess(peak(3000, mesh), 10 * peak(300, mesh))
