"""Spells `var[key]` with slices, gathers and reshapes."""

import operator
from typing import Any

import numpy as np

from plait import operators as ops
from plait.var import Dim, Size, Var

FAR = 2**48  # No axis is longer.


def _bound(end: Any) -> Size | None:
    if end is None or isinstance(end, Dim):
        return end
    return max(-FAR, min(operator.index(end), FAR))


def _strided(x: Var, axis: int, key: slice) -> Var:
    start, stop = _bound(key.start), _bound(key.stop)
    step = 1 if key.step is None else max(-FAR, min(operator.index(key.step), FAR))
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    if step < 0:
        # Index i of an axis is index -1 - i of its reverse, whichever end it counts from.
        start, stop = (None if end is None else -1 - end for end in (start, stop))
        backwards = -1 - ops.arange(x.graph, x.shape[axis])
        return ops.gather(x, _strided(backwards, 0, slice(start, stop, -step)), axis=axis)
    if start is not None or stop is not None:
        x = ops.slice(x, axis, start=start or 0, stop=stop)
    if step == 1:
        return x
    ids = ops.arange(x.graph, (x.shape[axis] + (step - 1)) // step) * step
    return ops.gather(x, ids, axis=axis)


def _picked(x: Var, axis: int, at: int) -> Var:
    size = x.shape[axis]
    if isinstance(size, Dim):
        return ops.gather(x, at, axis=axis)  # The run checks the index.
    if not -size <= at < size:
        raise IndexError(f"index {at} is out of range for axis {axis} of {x!r}")
    entry = ops.slice(x, axis, start=at % size, stop=at % size + 1)
    return entry.reshape([*x.shape[:axis], *x.shape[axis + 1 :]])


def _is_array(key: Any) -> bool:
    return not (key is None or key is ... or isinstance(key, slice | int | np.integer | Dim))


def index(x: Var, key: Any) -> Var:
    keys = list(key) if isinstance(key, tuple) else [key]
    ellipses = sum(key is ... for key in keys)
    untouched = x.ndim - sum(key is not None and key is not ... for key in keys)
    if untouched < 0 or ellipses > 1:
        raise IndexError(f"too many indices for {x!r}")
    if sum(map(_is_array, keys)) > 1:
        raise IndexError("only one index can be an array or a var")
    axis = 0
    for key in keys:
        rank = x.ndim
        if key is ...:
            axis += untouched
        elif key is None:
            x = x.reshape([*x.shape[:axis], 1, *x.shape[axis:]])
            axis += 1
        elif isinstance(key, slice):
            x = _strided(x, axis, key)
            axis += 1
        elif isinstance(key, int | np.integer) and not isinstance(key, bool):
            x = _picked(x, axis, int(key))
        elif isinstance(key, Dim):
            x = ops.gather(x, ops.size(x.graph, key), axis=axis)
        else:
            ids = key if isinstance(key, Var) else np.asarray(key)
            if str(ids.dtype) == "bool":
                raise IndexError("a mask would make the shape depend on values; use plait.where")
            x = ops.gather(x, ids, axis=axis)
            axis += x.ndim - rank + 1
    return x
