"""Counts the bytes that each block moves to and from each of a kernel's operands."""

import numpy as np

from .h100 import SECTOR_BYTES, WARP
from .memory import Array
from .threads import Launch, TraceError

NOWHERE = np.iinfo(np.int64).max


def pointers_in(launch: Launch) -> Array:
    """Returns the words of the arguments that point where Linux maps an emulated GPU's memory."""
    words = np.frombuffer(launch.arguments, np.int64, len(launch.arguments) // 8)
    return np.unique(words[words >> 44 == 7])


def distinct(rows: Array) -> Array:
    """Marks the first of each run of equal values in sorted rows."""
    marks: Array = rows != NOWHERE
    marks[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return marks


def bank_passes(offsets: Array, active: Array, width: int) -> Array:
    """Returns how many passes through the 32 banks of shared memory each warp's access takes."""
    unit = max(width, 4)
    lanes = 128 // unit  # These are served together, unless they conflict in a bank.
    words = (offsets // unit).reshape(-1, lanes)
    if (words[:, 1:] - words[:, :-1] == 1).all():
        return np.asarray(active.reshape(-1, WARP // lanes, lanes).any(2).sum(1))
    words = np.sort(np.where(active.reshape(-1, lanes), words, NOWHERE))
    groups, _ = found = distinct(words).nonzero()
    load = np.bincount(groups * lanes + words[found] % lanes, minlength=words.size)
    return np.asarray(load.reshape(-1, WARP // lanes, lanes).max(2).sum(1))


class Traffic:
    """An access belongs to the nearest pointer below it in the kernel's arguments. Each such
    operand has two streams: an even one of loads, and an odd one of stores."""

    def __init__(self, launch: Launch, blocks: int) -> None:
        self._pointers = pointers_in(launch)
        self._streams = 2 * len(self._pointers)
        self._first = np.repeat(np.arange(blocks) * self._streams, launch.threads // WARP)
        self._sectors = [np.zeros(0, np.int64)]
        self._requested = np.zeros((blocks, self._streams))
        self._ideal = np.zeros((blocks, self._streams))
        self.begin = np.full(self._streams, NOWHERE)
        self.end = np.zeros(self._streams, np.int64)

    def add(self, addresses: Array, active: Array, width: int, store: bool) -> Array:
        """Gives the number of 128-byte lines that each warp touches."""
        rows = np.sort(np.where(active, addresses, NOWHERE).reshape(-1, WARP))
        warps = np.flatnonzero(rows[:, 0] != NOWHERE)
        rows = rows[warps]
        operands = np.searchsorted(self._pointers, rows[:, 0], "right") - 1
        present = rows != NOWHERE
        last = rows.max(1, where=present, initial=0)
        if (operands < 0).any() or (last >> 44 != 7).any():
            raise TraceError("an address comes from no pointer in the arguments")
        streams = 2 * operands + store
        np.minimum.at(self.begin, streams, rows[:, 0])
        np.maximum.at(self.end, streams, last + width)

        requested = distinct(rows).sum(1) * width
        sectors = np.where(present, rows // SECTOR_BYTES, NOWHERE)
        fresh = distinct(sectors)
        coalesced = fresh.sum(1) * SECTOR_BYTES <= requested + SECTOR_BYTES
        cells = self._first[warps] + streams
        np.add.at(self._requested.ravel(), cells, requested)
        np.add.at(self._ideal.ravel(), cells, requested * coalesced * (width == 16))
        self._sectors.append((cells[:, None] << 42 | sectors)[fresh])

        lines = np.zeros(len(self._first), np.int64)
        lines[warps] = distinct(np.where(present, rows // 128, NOWHERE)).sum(1)
        return lines

    def totals(self) -> tuple[Array, Array]:
        """Returns the bytes moved, and those in coalesced 16-byte accesses, by block and stream.

        A block pays for every byte each time that it asks for it, and for no less than the whole
        sectors that it touches.
        """
        touched = np.sort(np.concatenate(self._sectors))[None]
        cells = touched[distinct(touched)] >> 42
        sectors = np.bincount(cells, minlength=self._requested.size).reshape(self._requested.shape)
        return np.maximum(self._requested, sectors * SECTOR_BYTES), self._ideal
