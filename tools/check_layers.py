"""Checks that each layer includes only itself and those below it, and no folders form a cycle."""

import graphlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

LAYERS = ["runtime", "comm", "graph", "ops", "tools/api"]
PUBLIC = {"plait.h", "custom.h", "c_api.h", "dlpack.h"}
SUFFIXES = {".h", ".c", ".cc", ".cuh", ".cu", ".inc"}
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


def may_include(path: str, header: str) -> bool:
    """Paths count from the root, and headers as sources spell them."""
    if not header.startswith("plait/"):
        return False
    target = header.removeprefix("plait/")
    if target in PUBLIC:
        target = f"tools/api/{target}"
    if path.startswith("tests/") or target in ("config.h", "ops.h"):
        return True
    for rank, layer in enumerate(LAYERS):
        if path.startswith(f"{layer}/"):
            return target.startswith(tuple(f"{below}/" for below in LAYERS[: rank + 1]))
    if path.startswith("tools/cli/") and target.startswith("tools/serve/"):
        return True
    if path.startswith("examples/") and target.endswith(".cuh"):
        return True
    # Programs have their own folder and the public headers.
    return header.removeprefix("plait/") in PUBLIC or Path(target).parent == Path(path).parent


def includes(root: Path) -> Iterator[tuple[str, str]]:
    """Yields each source's path with each header that it includes."""
    for folder in ["runtime", "comm", "graph", "ops", "tools", "tests", "examples"]:
        for file in sorted(f for f in (root / folder).rglob("*") if f.suffix in SUFFIXES):
            for header in INCLUDE.findall(file.read_text()):
                yield file.relative_to(root).as_posix(), header


def cycle(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Returns includes that lead from a folder of the layers back to itself, if there are any."""
    edges: dict[Path, dict[Path, str]] = {}
    for path, header in pairs:
        source, target = Path(path).parent, Path(header.removeprefix("plait/")).parent
        if path.startswith(tuple(LAYERS)) and source != target:
            edges.setdefault(source, {})[target] = f"{path} includes {header}"
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return [edges[source][target] for target, source in itertools.pairwise(error.args[1])]
    return []


def violations(root: Path) -> Iterator[str]:
    pairs = list(includes(root))
    for path, header in pairs:
        if not may_include(path, header):
            yield f"{path} may not include {header}"
    for include in cycle(pairs):
        yield f"folders form a cycle: {include}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1])) or 0)
