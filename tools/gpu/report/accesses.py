"""Executes the instructions that touch memory, and counts what they cost."""

import re
from collections.abc import Callable

import numpy as np

from .h100 import WARP
from .memory import Array, GlobalMemory, gather, scatter
from .sass import Instruction, Operand
from .threads import (
    ARGUMENT_WINDOW,
    LOCAL_WINDOW,
    RESERVED_SHARED_BYTES,
    SHARED_WINDOW,
    Launch,
    Threads,
    TraceError,
)
from .traffic import Traffic, bank_passes

GLOBAL = 0
SPACES = {"G": GLOBAL, "S": SHARED_WINDOW, "L": LOCAL_WINDOW}
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "S64": 8, "128": 16}
ATOMICS: dict[str, Callable[[int, int], int]] = {
    "ADD": int.__add__,
    "MIN": min,
    "MAX": max,
    "OR": int.__or__,
    "AND": int.__and__,
    "EXCH": lambda _, new: new,
}
MOST_EXACT_BYTES = 8 << 20


class NotExact(Exception):
    """An exact trace has read unknown memory, or has written more than is worth keeping."""


def width_of(i: Instruction) -> int:
    return next((WIDTHS[modifier] for modifier in i.modifiers if modifier in WIDTHS), 4)


class Accesses:
    """An exact trace keeps its stores to global memory. Any other drops them."""

    OPCODES = {"LDC", "ULDC", "LDGSTS", "LDSM", "ATOM", "ATOMS", "ATOMG", "REDG", "CCTL"}
    OPCODES |= {verb + space for verb in ["LD", "ST"] for space in ["", *SPACES]}

    def __init__(self, launch: Launch, t: Threads, memory: GlobalMemory, exact: bool) -> None:
        blocks = t.count // launch.threads
        self.traffic = Traffic(launch, blocks)
        # This counts each warp's passes through the LSU.
        self.passes = np.zeros(t.count // WARP, np.int64)
        self._t, self._global, self._exact = t, memory, exact
        self._stored = 0
        shared = RESERVED_SHARED_BYTES + -(-launch.shared_bytes // 16) * 16
        local = -(-launch.kernel.stack_bytes // 16) * 16
        arguments = t.banks[0]
        # Each has its bytes, the start of each thread's part, and the size of a part.
        self._spaces = {
            SHARED_WINDOW: (np.zeros(blocks * shared, np.uint8), t.slot * shared, shared),
            LOCAL_WINDOW: (np.zeros(t.count * local, np.uint8), t.index * local, local),
            ARGUMENT_WINDOW: (arguments, t.index * 0, len(arguments)),
        }

    def execute(self, i: Instruction) -> None:
        t, width = self._t, width_of(i)
        if i.opcode == "CCTL":
            self._control_cache(i)
        elif i.opcode == "LDGSTS":
            to, source, *wanted = i.operands
            reading = t.active & t.flag(wanted[0]) if wanted else t.active
            self._store("S", to, width, self._load("G", source, width, reading))
        elif i.opcode == "LDSM":
            self._load_matrices(i)
        elif i.opcode.startswith("ST"):
            words = [t.bits(i.operands[1], k) for k in range(-(-width // 4))]
            self._store(i.opcode[2:], i.operands[0], width, words)
        elif "LD" in i.opcode:
            d, source, *wanted = i.operands
            if i.opcode.endswith("C"):
                words = t.constant(source, width)
            else:
                reading = t.active & t.flag(wanted[0]) if wanted else t.active
                words = self._load(i.opcode[2:], source, width, reading)
            if "S8" in i.modifiers or "S16" in i.modifiers:
                words = [words[0].astype(f"i{width}").astype(np.uint32)]
            t.write_words(d, words)
        else:
            self._atomic(i, width)

    def _load_matrices(self, i: Instruction) -> None:
        """Each lane reads a row of one of four matrices, and gets two elements of each."""
        t = self._t
        if i.modifiers not in [("16", "M88", "4"), ("16", "MT88", "4")]:
            raise TraceError("this shape is not known")
        words = self._load("S", i.operands[1], 16, t.active)
        if any(len(word) > 1 or word != (words[0] & 0xFFFF) * 0x10001 for word in words):
            rows = (
                np.stack([t.each(word) for word in words], 1).view(np.uint16).reshape(-1, 4, 8, 8)
            )
            matrices = np.ascontiguousarray(rows.mT if "MT88" in i.modifiers else rows)
            words = [matrices[:, k].view(np.uint32).ravel() for k in range(4)]
        t.write_words(i.operands[0], words)

    def _control_cache(self, i: Instruction) -> None:
        """A prefetch touches a sector but asks for no bytes, since the load after it does."""
        t = self._t
        if i.modifiers in [("E", "PF1"), ("E", "PF2")]:
            pair = Operand(re.sub(r"(R\d+)", r"\1.64", i.operands[0].name))
            self.passes += self.traffic.add(t.each(t.address(pair)), t.active, 0, store=False)
        elif i.modifiers != ("IVALL",):
            raise TraceError("this instruction is not known")

    def _locate(
        self, letter: str, operand: Operand, width: int, active: Array, store: bool
    ) -> list[tuple[int, Array, Array]]:
        """Counts an access, and gives each space that it reaches, with its threads and offsets."""
        addresses = self._t.each(self._t.address(operand))
        if (addresses[active] % width).any():
            raise TraceError("an address is misaligned")
        parts = [(SPACES[letter], active)] if letter else []
        if not letter:
            windows = np.where(addresses >> 32 > ARGUMENT_WINDOW, GLOBAL, addresses >> 32)
            reached = np.flatnonzero(np.bincount(windows[active])).tolist()
            parts = [(window, active & (windows == window)) for window in reached]
        found = []
        for space, mask in parts:
            if space == GLOBAL:
                self.passes += self.traffic.add(addresses, mask, width, store)
                found.append((space, mask, addresses[mask]))
                continue
            _, starts, size = self._spaces[space]
            offsets = addresses % 2**32
            if (offsets[mask] + width > size).any():
                raise TraceError("an address is out of bounds")
            if space == SHARED_WINDOW:
                self.passes += bank_passes(offsets, mask, width)
            else:
                self.passes += self._t.by_warp(mask).any(1) * -(-width // 4)
            found.append((space, mask, (starts + offsets)[mask]))
        return found

    def _read(self, space: int, offsets: Array, width: int) -> list[Array]:
        if space != GLOBAL:
            return gather(self._spaces[space][0], offsets, width)
        if self._exact and not self._global.knows(offsets).all():
            raise NotExact
        return self._global.load(offsets, width)

    def _write(self, space: int, offsets: Array, width: int, words: list[Array]) -> None:
        if space != GLOBAL:
            scatter(self._spaces[space][0], offsets, width, words)
        elif self._exact:
            self._stored += len(offsets) * width
            if self._stored > MOST_EXACT_BYTES:
                raise NotExact
            self._global.store(offsets, width, words)

    def _load(self, letter: str, source: Operand, width: int, active: Array) -> list[Array]:
        """Threads that are active but do not read get zeros."""
        t = self._t
        words = [np.zeros(t.count, np.uint32) for _ in range(-(-width // 4))]
        for space, mask, offsets in self._locate(letter, source, width, active, store=False):
            for word, values in zip(words, self._read(space, offsets, width), strict=True):
                word[mask] = values
        # Most data is the filler, and arithmetic on one shared value is many times as quick.
        loaded = [word[t.active] for word in words]
        if all((word == word[0]).all() for word in loaded):
            return [word[:1] for word in loaded]
        return words

    def _store(self, letter: str, to: Operand, width: int, words: list[Array]) -> None:
        for space, mask, offsets in self._locate(letter, to, width, self._t.active, store=True):
            self._write(space, offsets, width, [self._t.each(word)[mask] for word in words])

    def _atomic(self, i: Instruction, width: int) -> None:
        """Threads go in rising order. Plait has no atomics on floats."""
        t = self._t
        counts = "POPC" in i.modifiers
        *results, target, source = (*i.operands, Operand("1")) if counts else i.operands
        name = next((m for m in i.modifiers if m in ATOMICS), "ADD" if counts else None)
        if name is None or any(modifier[0] == "F" for modifier in i.modifiers):
            raise TraceError("this atomic is not known")
        dtype = f"{'i' if 'S32' in i.modifiers or 'S64' in i.modifiers else 'u'}{width}"
        terms = t.each(t.wide_bits(source) if width == 8 else t.bits(source)).view(dtype)
        before = np.zeros(t.count, dtype)
        letter = i.opcode[-1].replace("M", "")
        for space, mask, offsets in self._locate(letter, target, width, t.active, store=True):
            old = np.stack(self._read(space, offsets, width), 1).view(dtype).ravel()
            cells = dict(zip(offsets.tolist(), old.tolist(), strict=True))
            for thread, offset in zip(np.flatnonzero(mask), offsets.tolist(), strict=True):
                before[thread] = np.array(cells[offset] % 256**width, np.uint64).astype(dtype)
                cells[offset] = ATOMICS[name](int(before[thread]), int(terms[thread]))
            new = np.array([value % 256**width for value in cells.values()], f"u{width}")
            words = list(new.view(np.uint32).reshape(len(new), -1).T)
            self._write(space, np.array(list(cells)), width, words)
        if results:
            t.write(results[-1], before)
