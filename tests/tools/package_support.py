"""Unpacks the package that `tools/dev` has built, to be used with the system's compilers."""

import os
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/embedding"
CMAKE, PKG_CONFIG = shutil.which("cmake"), shutil.which("pkg-config")
FROM_C = "0.3333 0.3333\n0.3333 0.5761\n"


def run(*command, cwd=EXAMPLES, **variables):
    environment = {"PATH": "/usr/bin:/bin", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise AssertionError(f"{command}:\n{done.stdout}{done.stderr}")
    return done.stdout


@unittest.skipUnless(Path("/usr/bin/c++").exists(), "the system has no compiler of its own")
class WithThePackage(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.scratch = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        archive = Path(os.environ["PLAIT_ARCHIVE"]).resolve()
        run("tar", "--extract", "--file", archive, "--directory", cls.scratch)
        (cls.prefix,) = cls.scratch.iterdir()
        cls.has_cuda = "PLAIT_CUDA 1" in (cls.prefix / "include/plait/config.h").read_text()

    def flags(self, name, kinds=("--cflags", "--libs")):
        folder = str(self.prefix / "lib/pkgconfig")
        return shlex.split(run(PKG_CONFIG, *kinds, name, PKG_CONFIG_PATH=folder))
