"""Prints benchmarks' counts."""

from collections.abc import Iterator

from . import h100
from .benchmark import Benchmark, Row
from .sampling import TOLERANCE

HEADING = """\
These are counts for an H100, not times. docs/gpu-performance.md explains them.

  least   global bytes, as a multiple of the least possible for the whole benchmark
  16 B    the share of those bytes that move in coalesced accesses of 16 bytes a thread
  instr   instructions for each element, and how many an H100 can issue while those bytes move
  busiest the pipe that needs the most clocks, and their share of the clocks that the bytes need
  tensor  the share of the matrix products' arithmetic that is on tensor cores

launches     MiB  least  16 B    instr/can     busiest tensor regs    KiB      blocks  occ."""


def figures(benchmark: Benchmark, rows: list[Row]) -> str:
    moved = sum(row.bytes for row in rows)
    least = f"{moved / benchmark.least_bytes:.3f}" if benchmark.least_bytes else ""
    flops = sum(row.flops for row in rows)
    if len(rows) == len(benchmark.rows):
        flops = max(flops, benchmark.least_flops)
    tensor = f"{sum(row.tensor_flops for row in rows) / flops:.0%}" if flops else ""
    ideal = instructions = busiest = ""
    own = [row for row in rows if row.ideal_bytes is not None]
    if clocks := sum(row.memory_clocks for row in own):
        ideal = f"{sum(row.ideal_bytes or 0 for row in own) / sum(row.bytes for row in own):.0%}"
        issued = sum(row.issued[h100.Pipe.ISSUE] for row in own)
        possible = clocks * h100.MULTIPROCESSORS / h100.CLOCKS[h100.Pipe.ISSUE]
        instructions = "/".join(
            f"{warps * h100.WARP / benchmark.elements:.1f}" for warps in [issued, possible]
        )
        loads = {pipe: sum(row.pipe_clocks[pipe] for row in own) / clocks for pipe in h100.Pipe}
        pipe = max(loads, key=loads.__getitem__)
        busiest = f"{pipe.name.lower()} {loads[pipe]:4.0%}" if loads[pipe] < 9.99 else ">999%"
    return (
        f"{sum(row.launches for row in rows):8} {moved / 2**20:7.1f} {least:>6} {ideal:>5} "
        f"{instructions:>12} {busiest:>11} {tensor:>6}"
    )


def lines(benchmark: Benchmark) -> Iterator[str]:
    faults = benchmark.faults()
    yield f"\n{benchmark.name}" + (f"  FAILS: {'; '.join(faults)}" if faults else "")
    for row in benchmark.rows:
        error = f" (±{row.error:.1%})" if row.error > TOLERANCE else ""
        share = row.pipe_clocks[h100.Pipe.MMA] / max(row.pipe_clocks.max(), 1)
        bound = f", tensor cores at most {share:.0%} busy" if share else ""
        yield f"{figures(benchmark, [row])} {row.grid:29}  {row.name}{error}{bound}"
    if len(benchmark.rows) > 1:
        yield f"{figures(benchmark, benchmark.rows)} {'':29}  in all"
