"""Times `plait.torch.clip_loss` against ring losses in PyTorch, on two Gloo ranks of one thread."""

import argparse
import ctypes
import functools
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import plait.torch
import torch
import torch.distributed as dist
from torch import Tensor

RANKS = 2
Product = Callable[[Tensor, Tensor], Tensor]
Results = list[Tensor]  # These are the loss and its three gradients, as DDP wants them.


def shift(chunk: Tensor, tag: int) -> Callable[[], Tensor]:
    """Starts to pass a chunk round the ring, and returns a function that awaits the next one."""
    rank, arriving = dist.get_rank(), torch.empty_like(chunk)
    sent = dist.isend(chunk, (rank + 1) % RANKS, tag=tag)
    received = dist.irecv(arriving, (rank - 1) % RANKS, tag=tag)

    def wait() -> Tensor:
        for work in filter(None, [sent, received]):
            work.wait()
        return arriving

    return wait


def circulate(chunk: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each rank's chunk, while the next one is on its way."""
    for step in range(RANKS):
        following = shift(chunk, tag=0) if step + 1 < RANKS else None
        yield (dist.get_rank() - step) % RANKS, chunk
        chunk = following() if following else chunk


def by_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies as Inductor's frozen models do. On AMD's CPUs, it is twice as fast as MKL."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def ring_loss(
    image: Tensor, text: Tensor, scale: Tensor, *, keep: bool, tile: int, multiply: Product
) -> Results:
    """Differentiates by hand, in place, since autograd would take more time and memory.

    It computes a square `tile` of logits at a time, and keeps them or computes them again.
    """
    image, text, scale = image.detach(), text.detach(), scale.detach()
    pairs, rank = len(image), dist.get_rank()
    parts = [slice(first, first + tile) for first in range(0, pairs, tile)]
    rows = torch.full([pairs], -torch.inf)
    columns = torch.full([RANKS, pairs], -torch.inf)
    kept = []
    for owner, chunk in circulate(text):
        for i in parts:
            scaled = scale * image[i]
            for j in parts:
                logits = multiply(scaled, chunk[j].T)
                rows[i] = rows[i].logaddexp(logits.logsumexp(1))
                columns[owner, j] = columns[owner, j].logaddexp(logits.logsumexp(0))
                kept += [logits] if keep else []
                del logits
    shares = [torch.empty_like(columns) for _ in range(RANKS)]
    dist.all_gather(shares, columns)
    columns = torch.stack(shares).logsumexp(0)
    loss = ((rows + columns[rank]).sum() / 2 - scale * dot(image, text)) / (pairs * RANKS)
    dist.all_reduce(loss)

    dimage, travelling = torch.zeros_like(image), None
    for owner, chunk in circulate(text):
        dchunk = torch.zeros(chunk.T.shape)  # Transposed, it spares a copy of each tile.
        for i in parts:
            scaled, transposed = scale * image[i], image[i].T.contiguous()
            for j in parts:
                logits = kept.pop(0) if keep else multiply(scaled, chunk[j].T)
                by_column = (logits - columns[owner, j]).exp_()
                dlogits = logits.sub_(rows[i, None]).exp_().add_(by_column)
                if owner == rank and i == j:
                    dlogits.diagonal().sub_(2)
                dimage[i].add_(multiply(dlogits, chunk[j]))
                dchunk[:, j].add_(multiply(transposed, dlogits))
                del logits, dlogits, by_column
        travelling = shift(dchunk.add_(travelling()) if travelling else dchunk, tag=1)
    assert travelling is not None
    dscale = dot(dimage, image) / (2 * pairs * RANKS)
    dist.all_reduce(dscale)
    factor = scale / (2 * pairs)
    return [loss, dimage.mul_(factor), travelling().mul_(factor).T, dscale]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten() @ b.flatten()


def plait_loss(image: Tensor, text: Tensor, scale: Tensor) -> Results:
    loss = plait.torch.clip_loss(image, text, scale, group=dist.group.WORLD)
    return [loss.detach(), *torch.autograd.grad(loss, [image, text, scale])]


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(run: Callable[[], Results]) -> tuple[Results, float, float]:
    """Returns the results, and the seconds and the added resident MiB of the worse rank."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident_mib("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    results = run()
    cost = torch.tensor([time.perf_counter() - start, resident_mib("VmHWM") - before])
    dist.all_reduce(cost, dist.ReduceOp.MAX)
    return results, float(cost[0]), float(cost[1])


def compare(options: argparse.Namespace) -> None:
    pairs = options.pairs // RANKS
    ways: dict[str, Any] = {"Plait": plait_loss}
    forms: dict[str, tuple[int, Product]] = {
        "whole blocks": (pairs, torch.matmul),
        f"tiles of {options.tile}² from oneDNN": (options.tile, by_onednn),
    }
    for form, (tile, multiply) in forms.items():
        for keep, verb in [(True, "keeps"), (False, "recomputes")]:
            ring = functools.partial(ring_loss, keep=keep, tile=tile, multiply=multiply)
            ways[f"PyTorch, {verb} {form}"] = ring
    ways = {name: way for name, way in ways.items() if way is plait_loss or options.filter in name}
    torch.manual_seed(dist.get_rank())
    features = [torch.nn.functional.normalize(torch.randn(pairs, options.width)) for _ in range(2)]
    inputs = [tensor.requires_grad_() for tensor in [*features, torch.tensor(14.3)]]
    for way in ways.values():  # This loads the code.
        way(inputs[0][:8], inputs[1][:8], inputs[2])

    # Plait keeps its memory for later calls, so only the first round shows how much that is.
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    peaks: dict[str, float] = {}
    expected: Results = []
    for _ in range(options.rounds):
        for name, way in ways.items():
            results, took, peak = measure(functools.partial(way, *inputs))
            seconds[name].append(took)
            peaks.setdefault(name, peak)
            expected = expected or results
            for result, other in zip(results, expected, strict=True):
                assert (result - other).abs().max() <= 1e-3 * other.abs().max(), name
    if dist.get_rank() != 0:
        return
    print(f"{options.pairs} pairs of {options.width}, PyTorch {torch.__version__}\n")
    print("| loss | time | over Plait's | range | peak memory | Plait's over it |")
    print("|---|---|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [own / plaits for own, plaits in zip(times, seconds["Plait"], strict=True)]
        print(
            f"| {name} | {statistics.median(times):.3g} s | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f}–{max(ratios):.2f} | {peaks[name]:.0f} MiB "
            f"| {peaks['Plait'] / max(peaks[name], 1):.2f} |"
        )


def be_rank(rank: int, meeting: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    compare(options)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench-torch", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a part of the rivals' names")
    parser.add_argument("--pairs", type=int, default=16384, help="on both ranks together")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            multiprocessing.get_context("spawn").Process(
                target=be_rank, args=(rank, f"{folder}/meeting", options)
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
