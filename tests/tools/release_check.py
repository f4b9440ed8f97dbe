"""The last release's examples and stored files work unchanged: tools/dev test-release.

The custom operator is left out, since docs/compatibility.md lets its interface change.
"""

import json
import os
import shutil
import unittest
from pathlib import Path

import numpy as np
from package_support import CMAKE, FROM_C, ROOT, WithThePackage, run
from safetensors.numpy import load_file

RELEASE = "e09dbc6e71ebca7a3a95345883ed1ed156e398ac"


class Release(WithThePackage):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        archive = cls.scratch / "release.tar"
        run("git", "archive", "--output", archive, RELEASE, "examples", "tests/stored", cwd=ROOT)
        run("tar", "--extract", "--file", archive, cwd=cls.scratch)
        cls.examples = cls.scratch / "examples"

    def build(self, source, *flags):
        program = self.scratch / Path(source).stem
        flags = [*self.flags("plait"), *flags]
        run("c++", "-std=c++20", self.examples / source, "-o", program, *flags)
        return program

    def plait(self, *args):
        return run(self.prefix / "bin/plait", *args, "--devices", "cpu", cwd=self.scratch)

    def results(self, graph, *options):
        self.plait("run", graph, "-o", "out.safetensors", *options)
        return load_file(self.scratch / "out.safetensors")

    def test_the_embedding_examples(self):
        folder, build = self.examples / "embedding", self.scratch / "cmake"
        run(CMAKE, "-S", folder, "-B", build, f"-DCMAKE_PREFIX_PATH={self.prefix}")
        run(CMAKE, "--build", build, "--parallel", "2", "--target", "from_c", "service")
        self.assertEqual(run(build / "from_c", cwd=folder), FROM_C)
        self.assertEqual(run(build / "service", cwd=folder), "1000 right answers\n")

    def test_the_sequence_parallel_example(self):
        self.assertEqual(run(self.build("sequence_parallel.cc")), "1.04853 2.53137\n")

    def test_the_example_of_two_processes(self):
        mpi = Path(shutil.which("mpirun")).parents[1]
        # The package's own libraries come first on the run path, and the environment has MPI.
        flags = ["-idirafter", mpi / "include", mpi / "lib/libmpi.so", f"-Wl,-rpath,{mpi}/lib"]
        launch = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl sm,self -n 2"
        printed = run(*launch.split(), self.build("processes.cc", *flags), **os.environ)
        ranks = ["rank 0: 1.05261", "rank 1: 0.525648 1.38734"]
        self.assertEqual(sorted(printed.splitlines()), ranks)

    def test_the_graph_files(self):
        contrastive = self.results("examples/contrastive.json")
        self.assertAlmostEqual(contrastive["loss"].item(), 0.988534, delta=2e-6)
        split = self.results("examples/mlp.json", "--random", "0")
        whole = self.results("examples/mlp.json", "--random", "0", "--mesh", "tp=1")
        for name in ["loss", "dup"]:
            allowed = 1e-4 * np.abs(whole[name]).max()
            np.testing.assert_allclose(split[name], whole[name], rtol=0, atol=allowed)

    def test_the_minilm_program_saves_the_model_of_its_graph_file(self):
        program = self.build("minilm/minilm.cc")
        run(program, self.scratch / "saved.json")
        random = ["--random", "0", "--dim", "batch=2,seq=5"]
        want = self.results("examples/minilm/graph.json", *random)["embedding"]
        np.testing.assert_allclose(np.linalg.norm(want, axis=1), 1, rtol=1e-5)
        np.testing.assert_array_equal(self.results("saved.json", *random)["embedding"], want)

        run(program, self.scratch / "train.json", "train")
        sizes = ["--dim", "batch=4,word.seq=3,definition.seq=5", "--mesh", "dp=2,tp=2"]
        plan = json.loads(self.plait("plan", "train.json", "--json", *sizes))
        self.assertGreater(plan["moved_bytes"], 0)

    def test_the_stored_checkpoint_resumes_as_an_unbroken_run_goes_on(self):
        def losses(log, *options):
            self.plait("run", "tests/stored/graph-1.json", "--steps", "8", "--log", log, *options)
            return np.loadtxt(self.scratch / log, delimiter=",", skiprows=1)

        whole = losses("whole.csv")
        rest = losses("rest.csv", "--resume", "tests/stored/checkpoint-1.safetensors")
        self.assertEqual(whole[0, 1], 3.5**2 + 1.5**2 + 6.25**2 + 0.25**2)
        np.testing.assert_allclose(rest, whole[3:], 1e-6)


if __name__ == "__main__":
    unittest.main()
