"""Creates a conda environment with py-rattler, for machines without micromamba, mamba or conda.

usage: create_environment.py ENVIRONMENT.yml PREFIX
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import MatchSpec, VirtualPackage, install, solve


def read_lists(path: Path) -> dict[str, list[str]]:
    """Returns the file's top-level lists, which are all of YAML that these files use."""
    lists: dict[str, list[str]] = {}
    current: list[str] = []
    for line in path.read_text().splitlines():
        text = line.partition("#")[0].strip()
        if text.endswith(":"):
            current = lists.setdefault(text[:-1], [])
        elif text.startswith("- "):
            current.append(text[2:])
    return lists


async def create(file: Path, prefix: Path) -> None:
    lists = read_lists(file)
    # Given plain strings, the solver refuses conda's "name=version=build".
    specs = [MatchSpec(spec, strict=False) for spec in lists["dependencies"]]
    records = await solve(lists["channels"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
    # Rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)
