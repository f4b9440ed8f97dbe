"""The wheel works away from the checkout and its environment: tools/dev test-wheel."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS, NEWEST_PEERS = Path(os.environ["PLAIT_PEERS"]), os.environ["PLAIT_NEWEST_PEERS"]
long_check = unittest.skipUnless(NEWEST_PEERS, "it downloads too much for the quick check")

# The network's settings and those of the caches are kept. What could find a library is not.
OF_THE_BUILD = re.compile(r"PYTHON.*|LD.*|CXX|AR|NM|STRIP|CUDA_.*|BOOST_ROOT|(PKG_CONFIG|CMAKE).*")
TOOLCHAIN = re.compile(
    r".*(cc|\+\+|make|mamba|conda|-linux-gnu-|clang|python|pkg-?conf).*"
    r"|ninja|meson|patchelf|a[rs]|ld(\..*)?|nm|strip|readelf|obj(copy|dump)"
)

GRAPH = """
import numpy as np, plait
graph = plait.Graph(mesh={"dp": 2})
x = graph.input("x", "f32", ["n"], placement={"dp": plait.Shard(0)})
graph.output("dx", *plait.grad(plait.sum(x * x), [x]))
session = plait.Session(graph, devices=["cpu"])
try:
    session.run({})
except ValueError:
    print(session.run({"x": np.float32([1, 2, 3])})["dx"])
"""
# This loads the libraries in the order of its arguments, and then uses each.
TOGETHER = """
import ctypes, importlib, sys
for name in sys.argv[1:]:
    if "/" in name:
        ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    elif hasattr(module := importlib.import_module(name), "InferenceSession"):
        module.InferenceSession("relu.onnx")

import numpy as np, onnx, onnxruntime, plait
onnx.checker.check_model("relu.onnx", full_check=True)
for runtime in onnxruntime, plait:
    session = runtime.InferenceSession("relu.onnx")
    print(*session.run(None, {"x": np.float32([-1, 2])}))
if torch := sys.modules.get("torch"):
    assert torch.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
"""


def setUpModule():
    """Installs Plait for the oldest Python, with no compiler or conda on the path."""
    global scratch, package
    scratch = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
    (scratch / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not TOOLCHAIN.fullmatch(program.name):
            (scratch / "bin" / program.name).symlink_to(program)
    shutil.copytree(ROOT / "examples/python", scratch, dirs_exist_ok=True)
    shutil.copy(ROOT / "tools/gpu/relu.onnx", scratch)

    run(os.environ["PLAIT_OLDER_PYTHON"], "-m", "venv", "venv")
    run("pip", "install", "--no-compile", os.environ["PLAIT_REQUIREMENT"])
    installed = re.findall(r"^[\w-]+", run("pip", "freeze"), re.MULTILINE)
    assert installed == ["numpy", "plait"], installed
    run("pip", "install", "--no-compile", "-r", "requirements.txt", "onnx", "onnxruntime", "openai")

    # Other Pythons find the packages that serve any version in this folder.
    [package] = scratch.glob("venv/lib/*/site-packages/plait")
    (scratch / "abi3").mkdir()
    for name in "plait", "tokenizers":
        (scratch / "abi3" / name).symlink_to(package.parent / name)


def run(*command, text="", **variables):
    environment = {
        name: value for name, value in os.environ.items() if not OF_THE_BUILD.fullmatch(name)
    }
    environment |= {"PATH": f"{scratch}/venv/bin:{scratch}/bin", "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        command,
        cwd=scratch,
        env=environment | variables,
        input=text,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise AssertionError(f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Contents(unittest.TestCase):
    def test_a_graph_runs_on_each_version_of_python(self):
        for python in "python", PEERS / "bin/python", sys.executable:
            self.assertEqual(run(python, "-c", GRAPH, PYTHONPATH="abi3"), "[2. 4. 6.]\n")

    def test_the_command_runs_a_graph_and_a_model(self):
        self.assertIn("0.98853", run("plait", "run", ROOT / "examples/contrastive.json"))
        self.assertRegex(run("plait", "run", "relu.onnx", "--random", "0"), r"y +f32\[2\]")

    def test_it_loads_only_its_own_libraries_and_the_systems(self):
        binaries = [package / "bin/plait", *package.glob("*.so"), *package.glob("lib/libplait*")]
        loaded = run("ldd", *(file for file in binaries if file.name != "libplait-mpi.so"))
        for line in re.findall("=> .*", loaded):
            self.assertRegex(line, f"=> ({package}|(/usr)?/lib)")

    def test_the_command_joins_processes_with_the_hosts_mpi(self):
        mpirun = [Path(sys.prefix, "bin/mpirun"), "--allow-run-as-root", "--oversubscribe"]
        mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "sm,self", "-n", "2"]
        command = ["plait", "--mpi", "run", ROOT / "examples/contrastive.json"]
        self.assertIn("0.98853", run(*mpirun, *command, LD_LIBRARY_PATH=f"{sys.prefix}/lib"))

    def test_what_it_bundles_comes_with_its_license(self):
        [licenses] = package.parent.glob("plait-*.dist-info/licenses")
        credited = {file.parent.name for file in licenses.glob("*/*")}
        self.assertLessEqual({"libabseil", "libonnx", "libprotobuf", "nanobind"}, credited)

    @long_check
    def test_it_looks_for_cublas_and_nccl_where_pytorch_puts_them(self):
        rpath = run(shutil.which("patchelf"), "--print-rpath", package / "lib/libplait.so.0")
        folders = re.findall(r"\$ORIGIN/\.\./\.\./([^:]*)", rpath)
        found = {file.name for folder in folders for file in Path(NEWEST_PEERS, folder).iterdir()}
        self.assertLessEqual({"libcublasLt.so.13", "libnccl.so.2"}, found)


class BesidePeers(unittest.TestCase):
    def check_both_orders(self, python, *peers, path="abi3"):
        for order in ["plait", *peers], [*peers, "plait"]:
            printed = run(python, "-c", TOGETHER, *order, PYTHONPATH=path)
            self.assertEqual(printed, "[0. 2.]\n" * 2)

    def test_pips_onnx_and_onnx_runtime(self):
        self.check_both_orders("python", "onnx", "onnxruntime")

    def test_condas_builds(self):
        self.check_both_orders(PEERS / "bin/python", "torch", "onnx", "onnxruntime")

    def test_an_onnx_and_a_protobuf_whose_symbols_come_first(self):
        self.check_both_orders(PEERS / "bin/python", PEERS / "lib/libonnx_proto.so")

    @long_check
    def test_pips_newest_builds(self):
        peers = "torch", "onnx", "onnxruntime"
        self.check_both_orders(PEERS / "bin/python", *peers, path=f"abi3:{NEWEST_PEERS}")


class Examples(unittest.TestCase):
    def test_mypy_accepts_them_against_the_installed_stubs(self):
        mypy = [sys.executable, "-m", "mypy", "--strict", "--config-file", ROOT / "pyproject.toml"]
        run(*mypy, "--python-executable", "venv/bin/python", *scratch.glob("*.py"))

    def test_embed(self):
        self.assertRegex(run("python", "embed.py"), r"^ 0\.\d\d  Knead the dough")

    def test_rerank(self):
        self.assertRegex(run("python", "rerank.py"), r"^ *[\d.]+  Berlin has 3.7 million")

    def test_the_service(self):
        run("python", ROOT / "tests/tools/service_client.py")

    def test_two_towers(self):
        torchrun = [PEERS / "bin/torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        torchrun += ["--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
        printed = run(*torchrun, "two_towers.py", PYTHONPATH="abi3", GLOO_SOCKET_IFNAME="lo")
        self.assertIn("48 of 48 pictures", printed)

    @long_check
    def test_chat(self):
        self.assertIn("Paris", run("python", "chat.py", text="What is the capital of France?\n"))


if __name__ == "__main__":
    unittest.main()
