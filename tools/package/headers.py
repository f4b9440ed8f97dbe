"""Finds the headers that users need, by following includes. Run as a program, it installs them.

usage: headers.py BUILD_INCLUDE_FOLDER INCLUDEDIR, from `meson install`
"""

import os
import re
import shutil
import sys
from pathlib import Path

# The last one is what the CUDA kernel of a custom operator includes.
ENTRY_POINTS = [
    "plait/c_api.h",
    "plait/custom.h",
    "plait/dlpack.h",
    "plait/plait.h",
    "plait/runtime/cuda/threads.cuh",
]
INCLUDE = re.compile(r'^#include "(plait/.*)"', re.MULTILINE)


def public_headers(include_folder: Path) -> list[str]:
    """Returns the entry points and all that they include, by the names that users include."""
    found = list(ENTRY_POINTS)
    for header in found:
        included = INCLUDE.findall((include_folder / header).read_text())
        found += sorted(set(included).difference(found))
    return found


def install(include_folder: Path, destination: Path) -> None:
    for header in public_headers(include_folder):
        (destination / header).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(include_folder / header, destination / header)


if __name__ == "__main__":
    install(Path(sys.argv[1]), Path(os.environ["MESON_INSTALL_DESTDIR_PREFIX"], sys.argv[2]))
