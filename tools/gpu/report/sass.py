"""Reads kernels out of compiled sm_90 code, with cuobjdump and nvdisasm."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Operand:
    """As in `-|R4|.H1_H1`: a register, number, label or address, with its decorations."""

    name: str
    sign: str = ""  # One of - ~ ! or nothing.
    absolute: bool = False
    selector: str = ""

    @cached_property
    def is_predicate(self) -> bool:
        return re.fullmatch(r"U?P[0-6T]", self.name) is not None


@dataclass(frozen=True, eq=False)
class Instruction:
    text: str
    guard: Operand | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    listing: str
    registers: int
    stack_bytes: int
    arguments_end: int  # The arguments end the first bank of constants, at this offset.
    constants: dict[int, bytes]  # The compiler filled these banks, as for jump tables.

    @cached_property
    def code(self) -> list[Instruction]:
        """A label has become the index of the instruction that it marks."""
        labels: dict[str, int] = {}
        lines: list[str] = []
        for label, line in re.findall(r"^(\S+):$|^\s+/\*\w+\*/\s+(.*?) *;", self.listing, re.M):
            if label:
                labels[label] = len(lines)
            else:
                lines.append(line)
        return [
            parse(re.sub(r"`\((.*?)\)", lambda m: f", {labels.get(m[1], m[1])}", line))
            for line in lines
        ]


@cache
def parse_operand(text: str) -> Operand:
    register = re.fullmatch(r"([-~!]?)(\|?)(U?[RP]\w+|c\[.*\])\|?(?:\.(\w+))?\|?", text)
    if register is None:
        return Operand(text)
    return Operand(register[3], register[1], bool(register[2]), register[4] or "")


@cache
def parse(text: str) -> Instruction:
    bare = re.sub(r"\.reuse|\(\*.*\*\)", "", text)
    words = bare.replace(",", " ").split()
    guard = parse_operand(words.pop(0)[1:]) if words[0].startswith("@") else None
    opcode, *modifiers = words[0].split(".")
    return Instruction(text, guard, opcode, tuple(modifiers), tuple(map(parse_operand, words[1:])))


def output_of(*command: str | Path, stdin: str = "", folder: str | None = None) -> str:
    return subprocess.check_output(command, input=stdin, text=True, cwd=folder)


def demangle(names: Iterable[str]) -> list[str]:
    """nvcc and the host's compiler mangle an unnamed namespace differently, but print it alike."""
    return output_of("c++filt", stdin="\n".join(names)).splitlines()


def sections_of(elf: bytes) -> dict[str, bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_bytes, count, names_at = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    names = elf[headers[names_at][1] :]
    return {
        names[name : names.index(0, name)].decode(): elf[offset : offset + size]
        for name, offset, size in headers
    }


def kernels_in_cubin(cubin: Path) -> Iterator[Kernel]:
    usage = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+).* CONSTANT\[0\]:(\d+)",
        output_of("cuobjdump", "-res-usage", cubin),
    )
    if not usage:
        return
    _, *parts = re.split(r"\.section\s+\.text\.([^,]+),", output_of("nvdisasm", "-c", cubin))
    listings = dict(zip(parts[::2], parts[1::2], strict=True))
    sections = sections_of(cubin.read_bytes())
    names = demangle(symbol for symbol, *_ in usage)
    for name, (symbol, registers, stack, end) in zip(names, usage, strict=True):
        banks = {
            bank: sections[section]
            for bank in range(1, 5)
            for section in [f".nv.constant{bank}", f".nv.constant{bank}.{symbol}"]
            if section in sections
        }
        yield Kernel(name, listings[symbol], int(registers), int(stack), int(end), banks)


def load(library: Path) -> dict[str, Kernel]:
    """Returns the kernels of a static library, by their demangled names."""
    kernels: list[Kernel] = []
    for member in output_of("ar", "t", library).splitlines():
        with tempfile.TemporaryDirectory() as folder:
            output_of("ar", "x", library.resolve(), member, folder=folder)
            output_of("cuobjdump", "-xelf", "sm_90", member, folder=folder)
            for cubin in Path(folder).glob("*.cubin"):
                kernels += kernels_in_cubin(cubin)
    return {kernel.name: kernel for kernel in kernels}
