"""Vars, their sizes, and the one function that adds an operator to a graph."""

from __future__ import annotations

import inspect
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from plait import _core
from plait.placement import Partial, Shard

if TYPE_CHECKING:
    from plait.graph import Graph

DTypeLike: TypeAlias = str | np.dtype[Any] | type
Operand: TypeAlias = "Var | Dim | npt.ArrayLike"

DTYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
}
FLOATS = ("f32", "f16", "bf16")
PACKAGE = f"{Path(__file__).parent}/"


def _dim_method(
    combine: Callable[[int | str, int | str], int | str], swap: bool = False
) -> Callable[[Dim, Size], Size]:
    def method(self: Dim, other: Size) -> Size:
        if not isinstance(other, int | np.integer | Dim):
            return NotImplemented
        return as_size(combine(other, self) if swap else combine(self, other))

    return method


class Dim(str):
    """A size that depends on named dims: a name, or a formula such as "=8*batch".

    Its `+`, `-`, `*`, `//` and `%` are those of numbers, and `//` truncates.
    """

    __add__ = _dim_method(_core.add_dims)  # type: ignore[assignment]
    __radd__ = _dim_method(_core.add_dims, swap=True)
    __sub__ = _dim_method(_core.subtract_dims)
    __rsub__ = _dim_method(_core.subtract_dims, swap=True)
    __mul__ = _dim_method(_core.multiply_dims)  # type: ignore[assignment]
    __rmul__ = _dim_method(_core.multiply_dims, swap=True)  # type: ignore[assignment]
    __floordiv__ = _dim_method(_core.divide_dims)
    __rfloordiv__ = _dim_method(_core.divide_dims, swap=True)

    def __mod__(self, other: Size) -> Size:  # type: ignore[override]
        return self - self // other * other

    if TYPE_CHECKING:
        # Type checkers want this of a slice's bounds.
        def __index__(self) -> int: ...

    def __neg__(self) -> Size:
        return 0 - self

    def __lt__(self, other: object) -> NoReturn:
        raise TypeError(f"the size {self} is not known until the graph runs")

    __le__ = __gt__ = __ge__ = __lt__


Size: TypeAlias = int | Dim


def as_size(size: int | str) -> Size:
    return Dim(size) if isinstance(size, str) else size


def _var_method(op: str, swap: bool = False) -> Callable[[Var, Operand], Var]:
    def method(self: Var, other: Operand) -> Var:
        return apply(op, [other, self] if swap else [self, other])[0]

    return method


class Var:
    """A value in a graph. It has NumPy's arithmetic, comparisons, `@` and indexing."""

    __array_ufunc__ = None  # NumPy then leaves `array * var` to the var.

    def __init__(self, graph: Graph, var: _core.Var) -> None:
        self.graph = graph
        self._var = var

    @property
    def dtype(self) -> str:
        return self._var.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(as_size, self._var.shape))

    @property
    def ndim(self) -> int:
        return len(self._var.shape)

    @property
    def name(self) -> str:
        """The name is empty if the var has none."""
        return self._var.name

    @property
    def T(self) -> Var:
        return apply("transpose", [self], {"perm": list(reversed(range(self.ndim)))})[0]

    def named(self, name: str) -> Var:
        """Gives the var the name that messages, traces and graph files use, and returns it."""
        if self._var.named(name).name != name:
            raise ValueError(f"{self!r} keeps the name that it was declared with")
        return self

    def astype(self, dtype: DTypeLike) -> Var:
        return apply("cast", [self], {"dtype": dtype})[0]

    def reshape(self, *shape: int | str | Sequence[int | str]) -> Var:
        sizes = as_list(shape[0]) if len(shape) == 1 else shape
        return apply("reshape", [self], {"shape": sizes})[0]

    __add__, __radd__ = _var_method("add"), _var_method("add", swap=True)
    __sub__, __rsub__ = _var_method("sub"), _var_method("sub", swap=True)
    __mul__, __rmul__ = _var_method("mul"), _var_method("mul", swap=True)
    __truediv__, __rtruediv__ = _var_method("div"), _var_method("div", swap=True)
    __pow__, __rpow__ = _var_method("pow"), _var_method("pow", swap=True)
    __matmul__, __rmatmul__ = _var_method("matmul"), _var_method("matmul", swap=True)
    __lt__, __gt__ = _var_method("less"), _var_method("less", swap=True)

    def __neg__(self) -> Var:
        return apply("neg", [self])[0]

    def __abs__(self) -> Var:
        return apply("abs", [self])[0]

    def __eq__(self, other: Operand) -> Var:  # type: ignore[override]
        return apply("equal", [self, other])[0]

    def __ne__(self, other: Operand) -> Var:  # type: ignore[override]
        return apply("not", [self == other])[0]

    # These are not the negations of > and <, which would be true of a NaN.
    def __le__(self, other: Operand) -> Var:
        return (self < other) | (self == other)

    def __ge__(self, other: Operand) -> Var:
        return (self > other) | (self == other)

    def __and__(self, other: Operand) -> Var:
        return apply("minimum", [self._as_truth(), other])[0]

    def __or__(self, other: Operand) -> Var:
        return apply("maximum", [self._as_truth(), other])[0]

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Var:
        return apply("not", [self._as_truth()])[0]

    def _as_truth(self) -> Var:
        if self.dtype != "bool":
            raise TypeError(f"&, | and ~ take bool vars, not {self.dtype}")
        return self

    def __getitem__(self, key: Any) -> Var:
        from plait._indexing import index

        return index(self, key)

    def __iter__(self) -> Iterator[Var]:
        if not self.shape or isinstance(self.shape[0], Dim):
            raise TypeError(f"cannot iterate over {self!r}, since its length is not a number")
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError("a var has no value until its graph runs; choose with plait.where")

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        name = self.name or f"%{self._var.id}"
        return f"Var({name}: {self.dtype}[{', '.join(map(str, self.shape))}])"


def as_list(items: Any) -> Any:
    """Returns a list of the items, or of one item that is given alone. None stays None."""
    if items is None:
        return None
    alone = isinstance(items, str | Var) or not isinstance(items, Iterable)
    return [items] if alone else list(items)


def dtype_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else "f32" if dtype is float else np.dtype(dtype).name
    return DTYPES.get(name, name)


def calling_line() -> tuple[str, int]:
    """Returns the line that called into this package."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return (ascii(frame.f_code.co_filename)[1:-1], frame.f_lineno) if frame else ("", 0)


def _spelled(value: Any) -> Any:
    """Returns an attribute's value as a graph file spells it."""
    match value:
        case float() | np.floating():
            return float(value) if math.isfinite(value) else str(value)
        case None | bool() | str():
            return value
        case np.bool_():
            return bool(value)
        case np.dtype() | type():
            return dtype_name(value)
        case Shard():
            sizes = {"sizes": list(value.sizes)} if len(value.sizes) else {}
            return _spelled({"shard": value.axis, "unit": value.unit, **sizes})
        case Partial():
            return "partial"
        case Var():
            raise TypeError(
                f"an attribute is fixed when the graph is built, so it cannot be {value!r}"
            )
        case Mapping():
            return {key: _spelled(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_spelled, value))
    return operator.index(value)


def _as_input(operand: Any, graph: Graph, dtypes: list[str]) -> _core.Var | int | float:
    """A size takes the dtype of the vars beside it, and so does an array of floats."""
    like = next((dtype for dtype in dtypes if dtype in FLOATS), None)
    match operand:
        case Var():
            return operand._var
        case Dim():
            size = apply("size", [], {"dim": operand}, graph)[0]
            return size.astype(like or (dtypes or ["i64"])[-1])._var
        case float() | np.floating():
            return float(operand)
        case int() | np.integer() | np.bool_() if -(2**63) <= int(operand) < 2**63:
            return int(operand)
    array = np.asarray(operand)
    if array.dtype == object:
        raise TypeError(f"expected a var, a number or an array, not {operand!r:.80}")
    return graph._graph.constant(array, like if array.dtype.kind == "f" else None, calling_line())


def apply(
    op: str,
    inputs: Sequence[Operand | None],
    attributes: Mapping[str, Any] = {},
    graph: Graph | None = None,
) -> list[Var]:
    """Adds a node, and returns its outputs. The last inputs may be None if they are optional."""
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    known = [operand for operand in given if isinstance(operand, Var)]
    if graph is None and not known:
        raise TypeError(f"{op} needs a var among its inputs; plait.constant makes one of an array")
    graph = graph or known[0].graph
    dtypes = list(dict.fromkeys(var.dtype for var in known))
    operands = [_as_input(operand, graph, dtypes) for operand in given]
    spelled = _spelled(attributes)
    if isinstance(spelled.get("dtype"), str):
        spelled["dtype"] = dtype_name(spelled["dtype"])
    outputs = graph._graph.apply(op, operands, json.dumps(spelled), calling_line())
    return [Var(graph, output) for output in outputs]
