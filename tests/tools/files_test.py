"""Files as other programs save them, files past a limit, and saves that are cut short."""

import itertools
import json
import pickle
import resource
import signal
import subprocess
import zipfile

import numpy as np
from cli_test import FED, GRAPH, NO_GPUS, PLAIT, InAFolder, W, X
from program import depends_on_memory_use
from safetensors.numpy import load_file, save_file


def limit(kind, most):
    return lambda: resource.setrlimit(kind, (most, most))


class Reading(InAFolder):
    def test_arrays_have_the_values_that_numpy_reads(self):
        arrays = {
            f"{index} 数 {code}": np.arange(np.prod(shape)).reshape(shape).astype(code, order=order)
            for index, (shape, code, order) in enumerate(
                itertools.product([(), (1,), (0, 3), (2, 3, 4)], [">f8", "<f2", ">i2", "?"], "CF")
            )
        }
        inputs = [{"name": name, "dtype": "f32", "shape": a.shape} for name, a in arrays.items()]
        self.graph(inputs=inputs, outputs=list(arrays))
        np.savez(self.folder / "stored.npz", unused=np.array([None]), **arrays)
        np.savez_compressed(self.folder / "packed.npz", **arrays)
        each = []
        for version, (name, array) in zip(itertools.cycle([1, 2, 3]), arrays.items()):
            with open(self.folder / f"{name}.npy", "wb") as file:
                np.lib.format.write_array(file, array, (version, 0))
            each += ["-i", f"{name}.npy"]
        for feeds in [["-i", "stored.npz"], ["-i", "packed.npz"], each]:
            self.plait("run", "graph.json", *feeds, "-o", "out.safetensors")
            outputs = load_file(self.folder / "out.safetensors")
            for name, array in arrays.items():
                np.testing.assert_array_equal(outputs[name], array.astype("f4"), name, strict=True)

    def test_weights_may_be_sharded_and_lie_beside_a_graph_in_another_folder(self):
        model = self.folder / "my modèle"
        model.mkdir()
        save_file({"w": W}, model / "part 1.safetensors")
        index = {"metadata": {}, "weight_map": {"w": "part 1.safetensors"}}
        (model / "m.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
        text = json.dumps({**GRAPH, "weights": "m.safetensors.index.json"}, indent=1)
        (model / "g.json").write_text("// Ünïcode\n" + text, "utf-16", newline="\r\n")
        self.plait("run", model / "g.json", *FED[1:], "-o", "out")
        np.testing.assert_array_equal(np.load(self.folder / "out/y.npy"), X @ W)

    def test_the_wrong_file_is_called_what_it_is_in_every_role(self):
        with zipfile.ZipFile(self.folder / "model.pt", "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps({}, 2))
        for contents, words in [
            (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
            (pickle.dumps(W), "pickle"),
            ((self.folder / "model.pt").read_bytes(), "PyTorch"),
            (b"\n<!DOCTYPE html>\n<html>", "web page"),
            (b"", "empty"),
        ]:
            (self.folder / "wrong").write_bytes(contents)
            for args in [["wrong"], [*FED, "-i", "wrong"], [*FED, "--weights", "wrong"]]:
                self.assertRegex(self.plait("run", *args, status=2).stderr, f"wrong: .*{words}")

    def test_the_schema_has_every_operator_with_its_attributes(self):
        node = json.loads(self.plait("schema").stdout)["definitions"]["node"]
        rules = {r["if"]["properties"]["op"]["const"]: r["then"] for r in node["allOf"]}
        listed = [line.split("(")[0] for line in self.plait("ops").stdout.splitlines()[::2]]
        self.assertEqual(list(rules), [*listed, "model"])
        softmax = rules["softmax"]["properties"]
        self.assertEqual(softmax["causal"]["enum"], [False, True, "top_left", "bottom_right"])
        self.assertEqual((softmax["in"]["minItems"], softmax["in"]["maxItems"]), (1, 2))
        self.assertEqual(rules["cast"]["required"], ["in", "dtype"])
        self.assertIs(rules["cast"]["additionalProperties"], False)


@depends_on_memory_use
class Limits(InAFolder):
    def refusal(self, memory=1 << 30, status=2):
        options = {"status": status, "preexec_fn": limit(resource.RLIMIT_AS, memory)}
        return self.plait("run", "graph.json", "--random", "0", **options).stderr

    def test_size(self):
        with open(self.folder / "graph.json", "r+b") as file:
            file.truncate((256 << 20) + 1)
        self.assertIn("limit of 256 MiB", self.refusal())

    def test_nesting_even_after_more_than_memory_could_hold(self):
        (self.folder / "graph.json").write_text("[" + "{}," * 20_000_000 + "[" * 64)
        self.assertIn("nests past the limit of 64", self.refusal())

    def test_nodes(self):
        node = '{"op": "neg", "in": ["v%d"], "out": ["v%d"]}'
        nodes = ",\n".join(node % (i, i + 1) for i in range(1_000_001))
        (self.folder / "graph.json").write_text(f'{{"plait": 1, "nodes": [{nodes}]}}')
        self.assertIn('"nodes" is past the limit of 1000000', self.refusal())

    def test_rank(self):
        self.graph(inputs=[{"name": "x", "dtype": "f32", "shape": [64] * 9}], outputs=["x"])
        self.assertIn("rank 9 is past the limit of 8", self.refusal())
        self.graph(inputs=[{"name": "x", "dtype": "f32", "shape": [1]}], outputs=["x"])
        np.save(self.folder / "x.npy", np.zeros([1] * 9))
        self.assertIn("rank 9", self.plait("run", "graph.json", "-i", "x.npy", status=2).stderr)

    def test_mesh_positions(self):
        self.graph(**{**GRAPH, "mesh": [{"name": "dp", "size": 1025}]})
        self.assertIn("limit of 1024", self.refusal())

    def test_instructions_of_a_long_chain_or_of_one_ring(self):
        rows = {"name": "v0", "dtype": "f32", "shape": [1024, 2], "placement": {"dp": {"shard": 0}}}
        chain = [{"op": "sin", "in": [f"v{i}"], "out": [f"v{i + 1}"]} for i in range(10_000)]
        ring = [
            {"op": "constant", "value": 1, "out": ["scale"]},
            {"op": "clip_loss", "in": ["v0", "v0", "scale"], "out": ["loss"]},
            {"op": "grad", "of": ["loss"], "wrt": ["v0"], "out": ["dv"]},
        ]
        mesh = [{"name": "dp", "size": 1024}]
        for nodes in [chain, ring]:
            self.graph(mesh=mesh, inputs=[rows], nodes=nodes, outputs=nodes[-1]["out"])
            self.assertIn("limit of 10000000 instructions", self.refusal())

    def test_memory_of_a_run(self):
        self.graph(inputs=[{"name": "x", "dtype": "f32", "shape": [1 << 45]}], outputs=["x"])
        self.assertIn("past the memory limit", self.refusal())

    def test_a_file_within_the_limits_that_memory_cannot_hold(self):
        (self.folder / "graph.json").write_text("[" + "{}," * 10_000_000 + "0]")
        self.assertIn("out of memory", self.refusal(memory=1 << 29, status=1))

    def test_a_run_within_the_limits_that_memory_cannot_hold(self):
        self.graph(inputs=[{"name": "x", "dtype": "f32", "shape": [1 << 27]}], outputs=["x"])
        self.assertIn("out of memory: cannot allocate 512", self.refusal(memory=1 << 29, status=1))


class Saving(InAFolder):
    def setUp(self):
        super().setUp()
        self.names = [f"y{i:03}" for i in range(200)]
        self.graph(
            params=[
                {"name": name, "dtype": "u8", "shape": [1000 * (i + 1)], "value": 1}
                for i, name in enumerate(self.names)
            ],
            outputs=self.names,
        )
        (self.folder / "old").mkdir()
        for name in self.names[::2]:
            (self.folder / f"old/{name}.npy").write_text("old")
        (self.folder / "old.safetensors").write_text("old")
        self.before = self.sizes()

    def sizes(self):
        return {path: path.is_dir() or path.stat().st_size for path in self.folder.rglob("*")}

    def test_a_full_disk_changes_nothing(self):
        for out in ["old", "new", "old.safetensors", "new.safetensors"]:
            full = limit(resource.RLIMIT_FSIZE, 150_000)
            done = self.plait("run", "graph.json", "-o", out, status=1, preexec_fn=full)
            self.assertIn("cannot write", done.stderr)
            self.assertEqual(self.sizes(), self.before)

    def test_ctrl_c_leaves_all_the_old_files_or_all_the_new(self):
        for out, watched in [("new", self.folder), ("old", self.folder / "old")]:
            with subprocess.Popen(
                [PLAIT, "run", "graph.json", "-o", out],
                cwd=self.folder,
                env=NO_GPUS,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            ) as process:
                while process.poll() is None and not any(watched.glob(".plait-*")):
                    pass
                process.send_signal(signal.SIGINT)
            self.assertIn(process.returncode, [-signal.SIGINT, 0])
            after = self.sizes()
            if after != self.before:  # It was too late.
                saved = [self.folder / out / f"{name}.npy" for name in self.names]
                self.assertEqual(set(after), {*self.before, self.folder / out, *saved})
                self.assertGreater(min(after[path] for path in saved), 1000)
            self.before = after
