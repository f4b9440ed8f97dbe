"""Runs tests/emulator/record.cc, which prints the work of each benchmark."""

import json
from pathlib import Path
from typing import Any

from . import sass

PROGRAM = "build/plait-record"
ANCHOR = "plait::emulator::controls()"


def records(names: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in sass.output_of(PROGRAM, names).splitlines()]


def find_kernels(library: Path) -> dict[int, sass.Kernel]:
    """Returns the compiled kernels, keyed by their emulated versions' distance from the anchor."""
    compiled = sass.load(library)
    symbols = [
        line.split() for line in sass.output_of("nm", "--defined-only", PROGRAM).splitlines()
    ]
    names = sass.demangle(symbol for _, _, symbol in symbols)
    addresses = {name: int(symbol[0], 16) for name, symbol in zip(names, symbols, strict=True)}
    return {
        addresses[name] - addresses[ANCHOR]: kernel
        for name, kernel in compiled.items()
        if name in addresses
    }
