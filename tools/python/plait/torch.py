"""Plait's contrastive loss, as an operator of PyTorch."""

import contextlib
import json
import math
import numbers
import os
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait import _core
from plait._arrays import LEGACY_DEFAULT_STREAM
from plait._torch_transport import Transport, timeout_of

__all__ = ["clip_loss"]

DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
ARGUMENTS = ["image_features", "text_features", "logit_scale"]
# An operator takes a group by its name, and this one stands for no group.
ALONE = ""

Facts = dict[str, str | float]


def clip_loss(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: Tensor | float,
    *,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Returns CLIP's symmetric cross-entropy, as the mean over the pairs of all ranks, in float32.

    Every rank of the group must call this, and then all or none must run its backward pass. DDP's
    or FSDP's average of the ranks' gradients is the gradient of that mean.

    Args:
        image_features: This rank's [pairs, width], as float32, bfloat16 or float16, on the CPU or
            a GPU. The number of pairs may differ between ranks, and may be 0.
        text_features: The same shape and dtype. Neither is normalised here.
        logit_scale: The factor of the logits, not its logarithm. All ranks must have the same.
        group: The ranks that share the batch, such as `torch.distributed.group.WORLD`. With None,
            the batch is this process's alone.

    Raises:
        ValueError: On every rank, if one has a bad argument or they disagree.
        RuntimeError: If a rank has died, or has not called within the group's timeout.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a ProcessGroup that has this rank, or None, not {group!r}")
    name = ALONE if group is None else group.group_name
    if isinstance(logit_scale, numbers.Real):
        logit_scale = torch.ones((), dtype=torch.float32, device="cpu") * float(logit_scale)
    arguments: list[Any] = [image_features, text_features, logit_scale]
    for role, argument in zip(ARGUMENTS, arguments, strict=True):
        if not isinstance(argument, Tensor):
            _ranks_of(name).refuse(f"{role} must be a tensor, not {type(argument).__name__}")
        if argument.layout != torch.strided:
            _ranks_of(name).refuse(f"{role} must be dense, not {argument.layout}")
        if argument.is_meta:  # The operator would return at once, and tell no other rank.
            _ranks_of(name).refuse(f"{role} is a meta tensor, which has no values")
    image, text, scale = arguments
    if image.dtype != text.dtype and torch.is_autocast_enabled(image.device.type):
        # Under autocast, the towers' last layers decide their dtypes.
        common = torch.promote_types(image.dtype, text.dtype)
        image, text = image.to(common), text.to(common)
    wanted = [torch.is_grad_enabled() and argument.requires_grad for argument in arguments]
    loss: Tensor = _forward_op(image, text, scale, wanted, name)[0]
    return loss


class _Ranks:
    """Holds what the calls on one group share. Its methods are collective."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.lock = threading.RLock()
        self.size = 1 if group is None else group.size()
        self._processes: _core.Processes | None = None
        self._transport: Transport | None = None
        # Each dtype has a session, and the device and the threads that this rank made it for.
        self._sessions: dict[torch.dtype, tuple[_core.Session, tuple[str, int]]] = {}
        self._in_use: object = None
        if group is not None and self.size > 1:
            self._rank, self._patience = group.rank(), timeout_of(group).total_seconds()
            self._transport = Transport(group)
            self._joining = False

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def _gather(self, own: dict[str, Any]) -> list[dict[str, Any]]:
        if self._transport is None:
            return [own]
        if self._processes is None:
            if self._joining:
                raise RuntimeError("the processes can no longer work together: they failed to join")
            self._joining = True
            self._processes = self._transport.messages.join(self._rank, self.size, self._patience)
        return [json.loads(text) for text in _core.gather(self._processes, json.dumps(own))]

    def refuse(self, problem: str) -> None:
        """Raises a `ValueError` here, and in the other ranks' `agree`."""
        with self.lock:
            self._check(self._gather({"problem": problem}))

    def _check(self, calls: list[dict[str, Any]]) -> None:
        for rank, call in enumerate(calls):
            if "problem" in call:
                raise ValueError(f"rank {rank}: " * (self.size > 1) + call["problem"])
        for what, first in calls[0]["same"].items():
            for rank, call in enumerate(calls):
                if not _same(first, other := call["same"][what]):
                    raise ValueError(
                        f"the ranks differ in {what}: rank 0 has {first}, "
                        f"but rank {rank} has {other}"
                    )

    def agree(
        self, image: Tensor, same: Facts, seed: float = 0
    ) -> tuple[_core.Session, int, float]:
        """Compares the ranks' calls. Returns their session, and the sums of pairs and of seeds."""
        place = str(image.device), torch.get_num_threads()
        session, made_for = self._sessions.get(image.dtype, (None, None))
        own = {"device": place[0], "ready": made_for == place, "pairs": len(image), "seed": seed}
        calls = self._gather({"same": same, **own})
        self._check(calls)
        if session is None or not all(call["ready"] for call in calls):
            self._sessions.pop(image.dtype, None)
            options = _core.SessionOptions()
            options.devices = [call["device"] for call in calls]
            options.threads = place[1]
            options.processes = self._processes
            session = _core.Session(_core.clip_loss_graph(DTYPES[image.dtype], self.size), options)
            self._sessions[image.dtype] = session, place
        return session, sum(call["pairs"] for call in calls), sum(call["seed"] for call in calls)

    def run(
        self, session: _core.Session, inputs: dict[str, Tensor], out: dict[str, Tensor]
    ) -> None:
        inputs = {name: tensor.detach().contiguous() for name, tensor in inputs.items()}
        image = inputs["image"]
        # The run follows the stream that DLPack's export has ordered after the current one.
        streams = {image.device.index: LEGACY_DEFAULT_STREAM} if image.is_cuda else {}
        # Only a timeout bounds a wait inside NCCL.
        timeout = self._patience if image.is_cuda and self.size > 1 else None
        settings = _core.RunSettings(timeout, None, None, False, streams)
        # If the run loses a rank, its abandoned messages may use these tensors at any later time.
        self._in_use = inputs, out
        try:
            with torch.cuda.device(image.device) if image.is_cuda else contextlib.nullcontext():
                _core.run_on_own_pieces(session, inputs, out, settings)
        except BaseException:
            del self._sessions[image.dtype]  # A run that fails closes its NCCL communicator.
            raise
        self._in_use = None


_alone = _Ranks()
_of_group: weakref.WeakKeyDictionary[dist.ProcessGroup, _Ranks] = weakref.WeakKeyDictionary()
# A session does not survive a fork.
os.register_at_fork(after_in_child=lambda: globals().update(_alone=_Ranks()))


def _ranks_of(name: str) -> _Ranks:
    if name == ALONE:
        return _alone
    try:
        group = dist.distributed_c10d._resolve_process_group(name)
    except RuntimeError as error:
        raise ValueError(f"the process group {name!r} has been destroyed") from error
    if group not in _of_group:
        _of_group[group] = _Ranks(group)
        weakref.finalize(group, _of_group[group].close)  # It also runs at exit.
    return _of_group[group]


def _problem_with(image: Tensor, text: Tensor, scale: Tensor) -> str | None:
    if image.ndim != 2 or image.shape != text.shape:
        shapes = f"{list(image.shape)} and {list(text.shape)}"
        return f"the features must have one shape [pairs, width], not {shapes}"
    if image.dtype != text.dtype or image.dtype not in DTYPES:
        dtypes = f"{image.dtype} and {text.dtype}"
        return f"the features must both be float32, bfloat16 or float16, not {dtypes}"
    if image.device != text.device or image.device.type not in ("cpu", "cuda"):
        return f"the features must be on one CPU or GPU, not on {image.device} and {text.device}"
    if scale.shape not in [(), (1,)] or scale.is_complex():
        return f"logit_scale must be one real number, not {scale.dtype} {list(scale.shape)}"
    return None


def _facts(pass_: str, image: Tensor, scale: Tensor, wanted: list[bool]) -> Facts:
    """Returns what must be the same on every rank."""
    names = [name for name, needed in zip(ARGUMENTS, wanted, strict=True) if needed]
    return {
        "the pass that they run": pass_,
        "the features' width": str(image.shape[1]),
        "the features' dtype": str(image.dtype),
        "the features' kind of device": image.device.type,
        "logit_scale": scale.item(),
        "the gradients that they need": ", ".join(names) or "none",
    }


def _same(a: str | float, b: str | float) -> bool:
    if isinstance(a, str) or isinstance(b, str):
        return a == b
    # Ranks on different hardware may round the scale's exponential differently.
    return math.isclose(a, b, rel_tol=1e-5) or (math.isnan(a) and math.isnan(b))


def _scalar_beside(image: Tensor, scale: Tensor) -> Tensor:
    return scale.reshape(()).to(image.device, torch.float32)


def _forward_outputs(image: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """Returns memory for the loss, and for the log-sum-exps of the rows and of the columns."""
    folds = (2, *image.shape[:1])
    loss, rows, columns = (image.new_empty(s, dtype=torch.float32) for s in [(), folds, folds])
    return loss, rows, columns


def _forward(
    image: Tensor, text: Tensor, scale: Tensor, wanted: list[bool], group: str
) -> tuple[Tensor, Tensor, Tensor]:
    ranks = _ranks_of(group)
    if problem := _problem_with(image, text, scale):
        ranks.refuse(problem)
    scale = _scalar_beside(image, scale)
    loss, rows, columns = _forward_outputs(image)
    # A run is fed every input of its graph, but this one does not read the backward pass's.
    unread = {"row_folds": rows, "column_folds": columns, "weight": scale}
    with ranks.lock:
        session, _, _ = ranks.agree(image, _facts("forward", image, scale, wanted))
        ranks.run(
            session,
            {"image": image, "text": text, "scale": scale, **unread},
            {"loss": loss, "new_row_folds": rows, "new_column_folds": columns},
        )
    return loss, rows, columns


def _backward_outputs(
    image: Tensor, text: Tensor, scale: Tensor, wanted: list[bool], *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns memory for the gradients. One that is not wanted is empty."""
    dimage, dtext, dscale = (
        like.new_empty(like.shape if needed else 0)
        for like, needed in zip([image, text, scale], wanted, strict=True)
    )
    return dimage, dtext, dscale


def _backward(
    image: Tensor,
    text: Tensor,
    scale: Tensor,
    wanted: list[bool],
    group: str,
    rows: Tensor,
    columns: Tensor,
    seed: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    ranks = _ranks_of(group)
    dimage, dtext, dscale = _backward_outputs(image, text, scale, wanted)
    scale = _scalar_beside(image, scale)
    out = {"dimage": dimage, "dtext": dtext, "dscale": torch.empty_like(scale)}
    with ranks.lock:
        facts = _facts("backward", image, scale, wanted)
        session, pairs, seeds = ranks.agree(image, facts, seed.item())
        # Every rank's loss depends on this rank's features, so their gradient takes all the seeds.
        # The weight is applied in f32, and a scaled loss therefore keeps f16 from underflowing.
        weight = torch.tensor(seeds / max(pairs, 1), dtype=torch.float32, device=image.device)
        saved = {"row_folds": rows, "column_folds": columns, "weight": weight}
        ranks.run(
            session,
            {"image": image, "text": text, "scale": scale, **saved},
            {name: out[name] for name, needed in zip(out, wanted, strict=True) if needed},
        )
    if wanted[2]:
        # Every rank gets the average already, so the scale need not be a parameter of DDP's.
        dscale.copy_(out["dscale"] / ranks.size)
    return dimage, dtext, dscale


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, _, ctx.group = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiate(ctx: Any, seed: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    image, text, scale, rows, columns = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    grads = _backward_op(image, text, scale, wanted, ctx.group, rows, columns, seed)
    kept = (grad if needed else None for grad, needed in zip(grads, wanted, strict=True))
    return (*kept, None, None)


def _define(name: str, run: Any, outputs: Any) -> Any:
    # The host takes part in every call, so none can be replayed from a CUDA graph.
    op = torch.library.custom_op(name, run, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    op.register_fake(outputs)
    return op


_forward_op = _define("plait::clip_loss", _forward, _forward_outputs)
_backward_op = _define("plait::clip_loss_backward", _backward, _backward_outputs)
_forward_op.register_autograd(_differentiate, setup_context=_save)
