"""Makes a folder work without the build's conda environment, by adding the libraries to its lib/.

The tarball and the wheel both come from this.
"""

import argparse
import os
import shutil
from pathlib import Path

import licenses
from isolate import dependencies, isolate, name_of, output_of

# Every Linux has these, and a process must have only one C++ runtime.
OF_THE_HOST = {"gcc_s", "stdc++", "z"}
# MPI is not bundled, since a cluster's own MPI knows its launcher and its network.
MPI_PART = "libplait-mpi.so"
# This is the usual place of cuBLASLt and NCCL.
CUDA_TOOLKIT = "/usr/local/cuda/lib64"


def is_binary(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def add_libraries(folder: Path, environment: Path) -> None:
    binaries = list(filter(is_binary, folder.rglob("*")))
    needed = dependencies([file for file in binaries if file.name != MPI_PART])
    foreign = set()
    for soname, library in needed.items():
        if not library.is_relative_to(environment) or name_of(soname) in OF_THE_HOST:
            continue
        # The C++ API shares Abseil with its host, and Abseil's symbols name their release.
        if soname.startswith("libabsl_"):
            shutil.copyfile(library, folder / "lib" / soname)
        else:
            foreign.add(name_of(soname))
    isolate(binaries, foreign, folder / "lib")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("licenses", type=Path, help="where the libraries' licenses go")
    parser.add_argument("--compiled-in", nargs="*", default=[], help="further packages to credit")
    parser.add_argument("--search", nargs="*", default=[], help="further folders to load from")
    args = parser.parse_args()

    add_libraries(args.folder, args.environment)
    bundled = [file for file in args.folder.glob("lib/*.so*") if file.name != MPI_PART]
    libraries = {name_of(file.name).removeprefix("plait-") for file in bundled}
    licenses.collect(args.licenses, args.environment, libraries, args.compiled_in)
    for file in filter(is_binary, args.folder.rglob("*")):
        folders = [os.path.relpath(to, file.parent) for to in [args.folder / "lib", *args.search]]
        search = [*(f"$ORIGIN/{folder}" for folder in folders), CUDA_TOOLKIT]
        output_of(os.environ["STRIP"], "--strip-unneeded", file)
        # A RUNPATH in a Python module would hide the interpreter's RPATH. Conda's finds its own
        # libstdc++ through that, and its other packages fail if the system's is loaded first.
        kind = ["--force-rpath"] if file.parent == args.folder else []
        output_of("patchelf", *kind, "--set-rpath", ":".join(search), file)


if __name__ == "__main__":
    main()
