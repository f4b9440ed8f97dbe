"""An all-gather by Gloo, between this process and a second one on loopback."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file


def gathering(rank: int, trial: Path) -> Callable[[], torch.Tensor]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    tensors = load_file(trial)
    piece, whole = tensors["ab"[rank]], torch.empty_like(tensors["y0"])
    dist.init_process_group("gloo", f"file://{trial}.meeting", rank=rank, world_size=2)

    def run() -> torch.Tensor:
        dist.all_gather_into_tensor(whole, piece)
        return whole

    assert torch.equal(run(), tensors["y0"])
    return run


def load(_work: str, trial: Path, _model: object) -> list[Callable[[], torch.Tensor]]:
    if os.fork() == 0:
        run = gathering(1, trial)
        with contextlib.suppress(RuntimeError):  # It ends when the first does.
            while True:
                run()
        os._exit(0)
    return [gathering(0, trial)]
