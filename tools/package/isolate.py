"""Gives binaries their own copies of libraries that a host program may have in another version.

usage: isolate.py BINARY COPY LIBRARY_NAME...

A new soname is not enough. A host's symbols come before a plugin's, and the loader even merges the
static variables of inline functions across libraries that are otherwise private. So the copies'
symbols get new names too.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def dependencies(binaries: Collection[Path]) -> dict[str, Path]:
    """Returns all that the binaries load, by soname."""
    found = re.findall(r"^\t(\S+) => (/.*) \(0x", output_of("ldd", *binaries), re.MULTILINE)
    return {soname: Path(path) for soname, path in found}


def name_of(soname: str) -> str:
    return soname.removeprefix("lib").partition(".so")[0]


def symbols_of(libraries: Collection[Path]) -> set[str]:
    listing = output_of(os.environ.get("NM", "nm"), "--dynamic", "--defined-only", *libraries)
    return set(re.findall(r"^\w+ \w ([^@\n]+)", listing, re.MULTILINE))


def isolate(binaries: Collection[Path], names: Collection[str], folder: Path) -> None:
    """Copies each library NAME to libplait-NAME.so in the folder, and has the binaries use that."""
    shared = dependencies(binaries)
    private = {soname: shared.pop(soname) for soname in list(shared) if name_of(soname) in names}
    # Libraries also define instances of the templates of others, such as libstdc++.
    symbols = symbols_of(private.values()) - symbols_of(shared.values())

    copies, replacements = [], []
    for soname, library in private.items():
        copy = shutil.copyfile(library, folder / f"libplait-{name_of(soname)}.so")
        output_of("patchelf", "--set-soname", copy.name, copy)
        output_of("patchelf", "--set-rpath", f"$ORIGIN:{library.parent}", copy)
        copies.append(copy)
        replacements += ["--replace-needed", soname, copy.name]
    output_of("patchelf", *replacements, *binaries, *copies)
    with tempfile.NamedTemporaryFile("w") as renaming:
        renaming.writelines(f"{symbol} plait_{symbol}\n" for symbol in sorted(symbols))
        renaming.flush()
        output_of("patchelf", "--rename-dynamic-symbols", renaming.name, *binaries, *copies)


if __name__ == "__main__":
    binary = Path(shutil.copy(sys.argv[1], sys.argv[2]))
    isolate([binary], sys.argv[3:], binary.parent)
    output_of("patchelf", "--add-rpath", "$ORIGIN", binary)
