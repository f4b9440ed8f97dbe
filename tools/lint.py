"""Runs the format checks, the static analysers and the check of layers. See `tools/dev lint`."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPTS = [
    "tools/package/pack",
    "tools/package/wheel",
    "tools/dev",
    ".ci/long",
    ".ci/run",
    ".ci/steps.sh",
    "tests/fuzz/run",
    "tools/gpu/bundle",
    "tools/gpu/run",
    "tools/gpu/tests",
]
# The types are checked in the build's copy of the package, which has its generated files too.
PACKAGE = "tools/python/plait/"
BY_SUFFIX = {
    ".cc": [],
    ".cpp": [],
    ".c": ["-std=c99"],
    # clang-tidy reads a CUDA source as the emulated GPUs do.
    ".cu": ["-x", "c++", "-include", "plait/tests/emulator/shim.h"],
}


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    return [
        path
        for path in subprocess.check_output(command, text=True).splitlines()
        if Path(path).exists()
    ]


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(done.stdout, end="", flush=True)
    return done.returncode == 0


def tidy_flags() -> list[str]:
    """Returns one set of flags that serves for any file."""
    flags: dict[str, None] = {}
    compiler = ""
    for entry in json.loads(Path("build/compile_commands.json").read_text()):
        if entry["file"].endswith(".cu"):
            continue
        words = shlex.split(entry["command"])
        compiler = next(word for word in words if word.endswith("++"))
        flags.update((w, None) for w in words if w.startswith(("-D", "-W", "-isystem", "-std")))
    sysroot = subprocess.check_output([compiler, "-print-sysroot"], text=True).strip()
    target = subprocess.check_output([compiler, "-dumpmachine"], text=True).strip()
    toolchain = [f"--gcc-toolchain={Path(compiler).parents[1]}", f"--sysroot={sysroot}"]
    return [*flags, *toolchain, f"--target={target}", "-Ibuild/include"]


def sources_in(unit: Path) -> set[Path]:
    """Returns the sources that a generated file includes."""
    included = re.findall(r'#include ?[<"](.*\.c[cu])[>"]', unit.read_text())
    paths = {(unit.parent / path).resolve() for path in included}
    generated = {path for path in paths if path.is_relative_to(Path("build").resolve())}
    return (paths - generated).union(*map(sources_in, generated))


def in_units(sources: list[str]) -> list[str]:
    """Replaces sources with the build's unity units, which parse their headers only once."""
    left = {Path(path).resolve(): path for path in sources}
    units = []
    for unit in sorted(Path("build").glob("**/*-unity0.cpp")):
        if [left.pop(path) for path in sources_in(unit) if path in left]:
            units.append(str(unit))
    return [*units, *left.values()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="format the sources first")
    parser.add_argument("paths", nargs="*", help="run clang-tidy only under these, file by file")
    args = parser.parse_args()
    os.chdir(Path(__file__).resolve().parents[1])
    cpp, python = files("*.h", "*.c", "*.cc", "*.cuh", "*.cu"), files("*.py")
    if args.fix:
        passes(["clang-format", "-i", *cpp])
        passes(["ruff", "format", *python])

    flags = tidy_flags()
    sources = [path for path in files(*args.paths) if Path(path).suffix in BY_SUFFIX]
    if "tools/bench/first_result.c" in sources:
        prefix = ["tools/dev", "peers", "python", "-c", "import sys; print(sys.prefix)"]
        peers = Path(subprocess.check_output(prefix, text=True).strip())
        flags.append(f"-isystem{next((peers / 'include').rglob('onnxruntime_c_api.h')).parent}")
    checks = [
        ["clang-format", "--dry-run", "--Werror", *cpp],
        ["ruff", "format", "--check", *python],
        ["ruff", "check", *python],
        ["mypy", f"build/{PACKAGE}", *(p for p in python if not p.startswith(("tests/", PACKAGE)))],
        ["shellcheck", "--external-sources", "--source-path=SCRIPTDIR", *SCRIPTS],
        [sys.executable, "tools/check_layers.py"],
        *(
            ["clang-tidy", "--quiet", path, "--", *flags, *BY_SUFFIX[Path(path).suffix]]
            for path in (sources if args.paths else in_units(sources))
        ),
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failed = list(pool.map(passes, checks)).count(False)
    print(f"lint: {len(checks) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
