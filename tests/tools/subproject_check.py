"""Builds the last commit as a Meson subproject from a git URL: tools/dev test-subproject."""

import subprocess
import tempfile
import unittest
from pathlib import Path

import readme_examples

WRAP = f"""[wrap-git]
url = {readme_examples.ROOT.as_uri()}
revision = HEAD
depth = 1

[provide]
dependency_names = plait
"""
PROJECT = """project('host', 'cpp', default_options: ['cpp_std=c++20'])
executable('host', 'readme.cc', dependencies: dependency('plait'), link_language: 'cpp')
"""


class Subproject(unittest.TestCase):
    def test_it_runs_the_readmes_examples(self):
        host = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (host / "subprojects").mkdir()
        (host / "subprojects/plait.wrap").write_text(WRAP)
        (host / "meson.build").write_text(PROJECT)
        readme_examples.write_program(host)
        options = ["--force-fallback-for=plait", "-Dplait:cuda=disabled"]
        subprocess.run(["meson", "setup", "build", *options], cwd=host, check=True)
        subprocess.run(["meson", "compile", "-C", "build"], cwd=host, check=True)
        printed = subprocess.check_output([host / "build/host"], text=True)
        self.assertEqual(printed, readme_examples.PRINTED)


if __name__ == "__main__":
    unittest.main()
