"""Counts the work of one benchmark, and checks it against its limits."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import h100
from .memory import Array, GlobalMemory
from .sampling import Counter
from .sass import Kernel
from .threads import Launch

MOST_BYTES = 1.05  # This is a multiple of the least bytes.
# A small kernel, such as one that adds partial sums, is seldom bound by memory. Together they may
# add this share to the clocks that the benchmark's bytes take.
MOST_EXCESS = 0.01


@dataclass
class Row:
    """The launches of one kernel on one grid, or the calls of a library."""

    name: str
    grid: str = ""
    launches: int = 0
    bytes: float = 0
    ideal_bytes: float | None = None  # It is not known for a library.
    issued: Array = field(default_factory=lambda: np.zeros(len(h100.Pipe)))
    multiprocessors: int = h100.MULTIPROCESSORS  # This many have a block.
    error: float = 0
    flops: int = 0
    tensor_flops: int = 0

    @property
    def memory_clocks(self) -> float:
        return self.bytes / h100.BYTES_PER_CLOCK

    @property
    def pipe_clocks(self) -> Array:
        return np.asarray(self.issued * h100.CLOCKS / self.multiprocessors)


@dataclass
class Benchmark:
    name: str
    half: bool
    elements: int
    least_bytes: int
    least_flops: int
    rows: list[Row]

    def total(self, figure: str) -> Any:
        return sum(getattr(row, figure) for row in self.rows)

    def faults(self) -> list[str]:
        faults = []
        if self.least_bytes:
            if (ratio := self.total("bytes") / self.least_bytes) > MOST_BYTES:
                faults.append(f"it moves {ratio:.3f} times the least bytes")
            excess = sum(max(row.pipe_clocks.max() - row.memory_clocks, 0) for row in self.rows)
            if excess > MOST_EXCESS * self.total("memory_clocks"):
                faults.append("it is not bound by memory")
        if self.least_flops and self.half:
            needed = max(self.total("flops"), self.least_flops)
            if (share := self.total("tensor_flops") / needed) < 1:
                faults.append(f"only {share:.0%} of its products are on tensor cores")
        return faults


def short_name(name: str) -> str:
    name = re.sub(r"(\(anonymous namespace\)|\w+)::|^void ", "", name)
    return name.rpartition("(")[0].replace("__nv_bfloat16", "bf16").replace("__half", "f16")


def describe_grid(launch: Launch) -> str:
    registers = launch.kernel.registers
    resident = h100.resident_blocks(launch.threads, registers, launch.shared_bytes)
    occupancy = min(resident, launch.blocks / h100.MULTIPROCESSORS) * launch.threads / 2048
    blocks = f"{launch.blocks}×{launch.threads}"
    return f"{registers:4} {launch.shared_bytes / 1024:6.1f} {blocks:>11} {occupancy:5.0%}"


def count(record: dict[str, Any], kernels: dict[int, Kernel]) -> Benchmark:
    """Takes a line that tests/emulator/record.cc printed."""
    memory = GlobalMemory()
    for address, data in record["integers"]:
        memory.give(address, bytes.fromhex(data))
    counter = Counter(memory)
    rows: dict[tuple[str, str], Row] = {}

    def row_for(name: str, grid: str = "") -> Row:
        row = rows.setdefault((name, grid), Row(name, grid))
        row.launches += 1
        return row

    for call in record["calls"]:
        if "kernel" in call:
            shape = (call[key] for key in ["blocks", "width", "height", "shared_bytes"])
            blocks, width, height, shared_bytes = shape
            arguments = bytes.fromhex(call["arguments"])
            launch = Launch(kernels[call["kernel"]], blocks, width, height, shared_bytes, arguments)
            counts = counter.count(launch)
            row = row_for(short_name(launch.kernel.name), describe_grid(launch))
            row.bytes += counts.bytes
            row.ideal_bytes = (row.ideal_bytes or 0) + counts.ideal_bytes
            row.issued += counts.issued
            row.flops = row.tensor_flops = round(row.issued[h100.Pipe.MMA] * h100.MMA_FLOPS)
            row.multiprocessors = min(launch.blocks, h100.MULTIPROCESSORS)
            row.error = max(row.error, counts.error)
        elif "flops" in call:
            row = row_for("cuBLASLt")
            row.bytes += call["bytes"]
            row.flops += call["flops"]
            row.tensor_flops += call["flops"] * call["on_tensor_cores"]
        elif call["within_gpu"]:
            row_for("a device copy").bytes += 2 * call["bytes"]
        else:
            row_for("a copy to or from the host").bytes += call["bytes"]
    figures = (record[key] for key in ["name", "half", "elements", "least_bytes", "flops"])
    name, half, elements, least_bytes, flops = figures
    return Benchmark(name, half, elements, least_bytes, flops, list(rows.values()))
