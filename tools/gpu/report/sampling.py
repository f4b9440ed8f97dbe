"""Scales the counts of some traced blocks to a whole launch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from . import h100
from .accesses import NotExact
from .memory import Array, GlobalMemory
from .threads import Launch
from .tracer import Tracer
from .traffic import pointers_in

FIRST_THREADS = 2048
MOST_THREADS = 32768  # At most this many are traced at once.
MOST_EFFORT = 1e9  # This is instructions times threads, and takes several seconds.
MOST_EXACT_THREADS = 1 << 20
TOLERANCE = 0.005


@dataclass(frozen=True)
class Counts:
    issued: Array  # This counts warp instructions, by pipe.
    bytes: float
    ideal_bytes: float  # These move in coalesced accesses of 16 bytes.
    error: float = 0  # Sampling may have missed by this share.


class Sample:
    """The blocks that have been traced.

    Work that only falls or only rises along the grid, as when a grid-stride loop ends sooner, is
    interpolated, and more blocks are traced where it changes. Any other is averaged over blocks
    drawn at random, since those that are chosen for their neighbours would bias the mean.
    """

    def __init__(self, launch: Launch, memory: GlobalMemory, exact: bool) -> None:
        self._launch, self._memory, self._exact = launch, memory, exact
        # A row has the instructions by pipe, then the bytes by stream, then the ideal bytes.
        self._rows: dict[int, Array] = {}
        self._begins: list[Array] = []
        self._ends: list[Array] = []
        self._shuffled = np.random.default_rng(0).permutation(launch.blocks)
        self._drawn = 0
        self.effort = 0

    def trace(self, blocks: Array) -> None:
        tracer = Tracer(self._launch, blocks, self._memory, self._exact)
        rows = np.hstack([tracer.run(), *tracer.traffic.totals()])
        self._rows.update(zip(blocks.tolist(), rows, strict=True))
        self.effort += tracer.steps * len(blocks) * self._launch.threads
        self._begins.append(tracer.traffic.begin)
        self._ends.append(tracer.traffic.end)

    def spans(self) -> tuple[Array, Array]:
        """Returns where each stream begins and ends."""
        return np.min(self._begins, 0), np.max(self._ends, 0)

    def draw(self, count: int) -> Array:
        self._drawn += count
        return self._shuffled[self._drawn - count : self._drawn]

    def choose(self, count: int) -> Array:
        """Returns about `count` more blocks to trace."""
        if not self._is_steady():
            return self.draw(count)
        blocks, gaps = np.array(sorted(self._rows)), self._gap_errors()
        shares = np.ceil(count * gaps / gaps.sum()).astype(int)
        spans = zip(blocks, blocks[1:], shares, strict=False)
        inside = [np.linspace(a + 1, b, n + 2)[1:-1].astype(int) for a, b, n in spans]
        return np.unique(np.concatenate(inside))

    def error(self) -> float:
        """Returns the relative error: a bound if the work is steady, or else a standard error."""
        if self._is_steady():
            return float(self._gap_errors().sum())
        drawn = self._shuffled[: self._drawn]
        unseen = 1 - len(drawn) / self._launch.blocks
        return float(self._work(drawn).std(0).max() * np.sqrt(unseen / max(len(drawn) - 1, 1)))

    def _table(self, blocks: Iterable[int]) -> Array:
        return np.array([self._rows[block] for block in blocks])

    def _work(self, blocks: Iterable[int]) -> Array:
        """Returns each block's instructions and bytes, as multiples of their means."""
        rows = self._table(blocks)
        moved, _ = np.hsplit(rows[:, len(h100.Pipe) :], 2)
        work = np.stack([rows[:, h100.Pipe.ISSUE], moved.sum(1)], 1)
        return np.asarray(work / np.maximum(work.mean(0), 1))

    def _is_steady(self) -> bool:
        if len(self._rows) == self._launch.blocks:
            return True
        changes = np.diff(self._work(sorted(self._rows)), axis=0)
        return bool(((changes <= 0).all(0) | (changes >= 0).all(0)).all())

    def _gap_errors(self) -> Array:
        blocks = sorted(self._rows)
        changes = abs(np.diff(self._work(blocks), axis=0)).max(1)
        return np.asarray((np.diff(blocks) - 1) * changes / 2 / self._launch.blocks)

    def _totals(self) -> Array:
        if not self._is_steady():
            drawn = self._table(self._shuffled[: self._drawn])
            return np.asarray(drawn.mean(0) * self._launch.blocks)
        blocks = sorted(self._rows)
        rows, skipped = self._table(blocks), np.diff(blocks)[:, None] - 1
        return np.asarray(rows.sum(0) + (skipped * (rows[1:] + rows[:-1]) / 2).sum(0))

    def counts(self) -> Counts:
        """An operand that stays in the cache moves no more bytes than it has."""
        issued, rest = np.split(self._totals(), [len(h100.Pipe)])
        asked, ideal = np.split(rest, 2)
        begins, ends = self.spans()
        sizes = np.maximum(ends - begins, 0)
        moved = np.where(sizes <= h100.CACHED_BYTES, np.minimum(asked, sizes), asked)
        ideal_bytes = (moved * ideal / np.maximum(asked, 1)).sum()
        return Counts(issued, moved.sum(), ideal_bytes, self.error())


def count_exactly(launch: Launch, memory: GlobalMemory) -> Counts:
    """Runs every block, and so computes the results. It raises NotExact if it lacks an input."""
    sample = Sample(launch, memory, exact=True)
    sample.trace(np.arange(1))
    step = MOST_THREADS // launch.threads
    for first in range(1, launch.blocks, step):
        sample.trace(np.arange(first, min(first + step, launch.blocks)))
    return sample.counts()


def estimate(launch: Launch, memory: GlobalMemory) -> Counts:
    """Traces the first block, the last and a few between, and then more until they settle it."""
    sample = Sample(launch, memory, exact=False)
    count = max(FIRST_THREADS // launch.threads, 4)
    sample.trace(np.union1d(sample.draw(count), [0, launch.blocks - 1]))
    while sample.error() > TOLERANCE and sample.effort < MOST_EFFORT:
        count = min(2 * count, MOST_THREADS // launch.threads)
        sample.trace(sample.choose(count))
    begins, ends = sample.spans()
    for begin, end in zip(begins[1::2].tolist(), ends[1::2].tolist(), strict=True):
        if begin < end:
            memory.forget(begin, end)
    return sample.counts()


class Counter:
    """Counts the launches of one run, in their order.

    A launch that reads only known memory, as one that sorts ids does, runs whole, so that later
    ones find its results. Those that differ only in their unknown operands' places count alike.
    """

    def __init__(self, memory: GlobalMemory) -> None:
        self._memory = memory
        self._estimates: dict[tuple[object, ...], Counts] = {}

    def count(self, launch: Launch) -> Counts:
        pointers = pointers_in(launch)
        arguments = launch.arguments
        for pointer in pointers[~self._memory.knows(pointers)].tolist():
            alignment = pointer % 256
            arguments = arguments.replace(pointer.to_bytes(8, "little"), alignment.to_bytes(8))
        key = (launch.kernel, launch.blocks, launch.width, launch.height, arguments)
        if key not in self._estimates:
            try:
                if launch.blocks * launch.threads <= MOST_EXACT_THREADS:
                    return count_exactly(launch, self._memory)
            except NotExact:
                pass
            self._estimates[key] = estimate(launch, self._memory)
        return self._estimates[key]
