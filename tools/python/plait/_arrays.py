"""Prepares the arguments that the extension cannot take as they are."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

CUDA = 2  # This is DLPack's number for the type of device.
LEGACY_DEFAULT_STREAM = 1


def shared(value: Any, name: str) -> object:
    """Returns a capsule of the value's own memory, if it has one."""
    if not hasattr(value, "__dlpack__") or isinstance(value, np.ndarray):
        return value
    # PyTorch would export such a view without its sign.
    if hasattr(value, "is_neg") and value.is_neg():
        raise ValueError(f"{name}: it is negated lazily; call its resolve_neg() first")
    try:
        if value.__dlpack_device__()[0] == CUDA:
            # The producer makes that stream wait for its own current one.
            return value.__dlpack__(stream=LEGACY_DEFAULT_STREAM)
        return value.__dlpack__()
    except BufferError as error:
        raise ValueError(f"{name}: {error}") from error


def converted(value: Any, name: str) -> object:
    """Returns a copy of the value that DLPack can describe."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name}: expected real numbers, not {type(value).__name__} of {array.dtype}"
        )
    return array.astype(array.dtype.newbyteorder("="), order="C")


def mark_written(arrays: Iterable[object]) -> None:
    """Tells PyTorch of a write, so that it refuses a backward pass that saved the old values."""
    if torch := sys.modules.get("torch"):
        for array in arrays:
            if isinstance(array, torch.Tensor):
                torch.autograd.graph.increment_version(array)
