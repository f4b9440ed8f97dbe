"""Collects the licenses of what a package bundles. CUDA_HOME is set if the build has CUDA."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isolate import name_of

# These packages are used only as headers, so no bundled library reveals them.
COMPILED_IN = {"cli11", "dlpack", "libboost-headers", "fmt", "nlohmann_json", "spdlog"}
# Conda's libstdc++ comes with the runtime exception to the GPL, but not with the GPL itself.
GPL = [Path("/usr/share/common-licenses/GPL-3"), Path("/usr/share/licenses/libgcc/COPYING3")]
LIBRARY = re.compile(r"lib/lib[^/]*\.so")


def records(environment: Path) -> Iterator[dict[str, Any]]:
    for file in sorted(environment.glob("conda-meta/*.json")):
        yield json.loads(file.read_text())


def texts_of(record: dict[str, Any], environment: Path) -> Iterator[Path]:
    """Some packages install their license, and the others leave it in conda's cache."""
    # Nanobind's hash map has its license only in its header.
    installed = re.compile(r"share/(licenses/|doc/.*LICENSE)|.*/tsl/robin_map\.h$")
    yield from (environment / file for file in record["files"] if installed.match(file))
    if "extracted_package_dir" in record:
        yield from Path(record["extracted_package_dir"]).glob("info/licenses/**/*")
    if record["name"] == "libstdcxx":
        yield from GPL


def texts_of_cuda(toolkit: Path) -> Iterator[Path]:
    """NVIDIA's installer, its wheels and conda each keep the license in another place."""
    yield toolkit / "EULA.txt"
    yield from toolkit.glob("dist-info/nvidia_cuda_runtime-*/licenses/*")
    for record in records(toolkit):
        if record["name"].startswith("cuda-cudart-static"):
            yield from texts_of(record, toolkit)


def copy(texts: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for text in filter(Path.is_file, texts):
        shutil.copyfile(text, folder / text.name)
    if not any(folder.iterdir()):
        sys.exit(
            f"found no license of {folder.name}; if conda's cache was cleaned, "
            "delete the environment, so that it is fetched again"
        )


def collect(to: Path, environment: Path, libraries: set[str], compiled_in: list[str]) -> None:
    """The libraries are named as the linker's -l names them, and the others as conda does."""
    for record in records(environment):
        its_libraries = {name_of(file[4:]) for file in record["files"] if LIBRARY.match(file)}
        if record["name"] in [*COMPILED_IN, *compiled_in] or libraries & its_libraries:
            copy(texts_of(record, environment), to / record["name"])
    if "PLAIT_CUDA 1" in Path("build/config.h").read_text():
        copy(texts_of_cuda(Path(os.environ["CUDA_HOME"])), to / "cuda-cudart")
