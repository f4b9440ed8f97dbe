"""Builds, loads and saves graphs."""

from __future__ import annotations

import enum
import numbers
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import numpy.typing as npt

from plait import _core
from plait.placement import Placement, declared
from plait.plan import Plan
from plait.var import DTypeLike, Operand, Var, as_list, calling_line, dtype_name

PathLike: TypeAlias = str | os.PathLike[str]
Quantization: TypeAlias = Literal["int8", "int4"]
Choice = TypeVar("Choice", bound=enum.Enum)


def choose(argument: str, value: str, choices: type[Choice]) -> Choice:
    if value not in choices.__members__:
        raise ValueError(f"{argument} must be one of {list(choices.__members__)}, not {value!r}")
    return choices[value]


def whole(argument: str, value: float | None) -> int:
    """Takes a float such as 4e9 too. None is 0, which stands for the default."""
    if value is not None and not (isinstance(value, numbers.Real) and float(value).is_integer()):
        raise ValueError(f"{argument} must be a whole number, not {value!r}")
    return int(value or 0)


def _sizes(name: str, shape: Sequence[int | str]) -> list[int | str]:
    if any(size is None for size in as_list(shape)):
        raise ValueError(f'{name}: a size that varies needs a name, such as "batch", not None')
    return [s if isinstance(s, str) else whole(f"each size of {name}", s) for s in as_list(shape)]


class Graph:
    """A graph is built as if it ran on one device. Placements say how it is split over the mesh.

    A placement maps mesh axes to a `Shard`, or is the number of the one position that holds the
    var. A call that makes a mistake raises `ValueError`, and leaves the graph usable.
    """

    def __init__(self, mesh: Mapping[str, int] = {}) -> None:
        self._graph = _core.Graph()
        self._declared: set[str] = set()
        self._outputs: set[str] = set()
        for axis, size in mesh.items():
            self._graph.set_mesh_axis(axis, whole(f"mesh axis {axis}", size))

    @staticmethod
    def _around(core: _core.Graph) -> Graph:
        graph = Graph()
        graph._graph = core
        graph._declared = {each.name for each in graph.inputs + graph.params + graph.states}
        graph._outputs = set(core.outputs())
        return graph

    @staticmethod
    def load(source: PathLike | bytes) -> Graph:
        """Reads a graph file or an ONNX model, from its path or from its bytes."""
        return Graph._around(own_copy(source))

    def save(self, path: PathLike, weights: PathLike | None = None) -> None:
        """Writes a graph file. If `weights` is given, it gets the params' arrays of values."""
        if weights is not None and os.path.exists(weights):
            # The weights are written first, so a failure of the graph file must show before.
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as trial:
                self._graph.copy().save(
                    Path(trial, Path(path).name), Path(trial, Path(weights).name)
                )
        self._graph.copy().save(path, weights)

    def to_json(self) -> str:
        """Returns the text of the graph file."""
        return self._graph.format()

    def copy(self) -> Graph:
        return Graph._around(self._graph.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Graph:
        return self.copy()

    def quantized(self, to: Quantization) -> Graph:
        """Returns a graph with quantised weights, which needs no weights file."""
        options = _core.SessionOptions()
        options.set_quantize(choose("to", to, _core.Quantization))
        return Graph._around(_core.quantize(self._graph.copy(), options))

    def plan(self, dims: Mapping[str, int] = {}) -> Plan:
        """Plans a run on the CPU with these sizes of the named dims. It needs no weights."""
        options = _core.SessionOptions()
        options.dims = dict(dims)
        return Plan(_core.explain(self._graph.copy(), options))

    def input(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int | str],
        *,
        placement: Placement | int | None = None,
    ) -> Var:
        """Declares a var that each run is fed. A str in its shape names a dim."""
        self._check_new(name, self._declared)
        var = self._graph.input(name, dtype_name(dtype), _sizes(name, shape), declared(placement))
        return self._declare(var)

    def param(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        *,
        placement: Placement | int | None = None,
        value: npt.ArrayLike | None = None,
        key: str = "",
    ) -> Var:
        """Declares a var that is loaded once: a copy of `value`, or `key` of the weights.

        A scalar value fills the param. The default key is the name.
        """
        self._check_new(name, self._declared)
        sizes = [whole(f"each size of param {name}", size) for size in as_list(shape)]
        var = self._graph.param(name, dtype_name(dtype), sizes, declared(placement), key, value)
        return self._declare(var)

    def state(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int | str],
        *,
        placement: Placement | int | None = None,
    ) -> Var:
        """Declares a var that stays on its devices between runs, and that `append` writes."""
        self._check_new(name, self._declared)
        var = self._graph.state(name, dtype_name(dtype), _sizes(name, shape), declared(placement))
        return self._declare(var)

    def output(self, name: str, var: Var) -> None:
        self._check_new(name, self._outputs)
        self._graph.output(name, *self._own([var]))
        self._outputs.add(name)

    def update(self, param: Var, value: Var) -> None:
        """After each run that succeeds, the param has this var's value."""
        self._graph.update(*self._own([param, value]))

    def recompute(self, start: Var | Sequence[Var], end: Var | Sequence[Var]) -> None:
        """Backward passes compute the values between these vars again, instead of keeping them."""
        self._graph.recompute(self._own(start), self._own(end))

    def set_weights(self, path: PathLike) -> None:
        """Names a tensor file, which wins over the values of the params declared so far."""
        set_weights(self._graph, path)

    def set_max_size(self, dim: str, size: int) -> None:
        """Makes runs with a larger size for the named dim an error."""
        self._graph.set_max_size(dim, size)

    def __getitem__(self, name: str) -> Var:
        """Returns the last var that has this name."""
        try:
            return Var(self, self._graph.find(name))
        except ValueError as error:
            raise KeyError(*error.args) from None

    __iter__ = None  # Python would otherwise iterate with `__getitem__`.

    @property
    def mesh(self) -> dict[str, int]:
        return dict(self._graph.mesh())

    @property
    def inputs(self) -> list[_core.Declaration]:
        return self._graph.inputs()

    @property
    def params(self) -> list[_core.Declaration]:
        return self._graph.params()

    @property
    def states(self) -> list[_core.Declaration]:
        return self._graph.states()

    @property
    def outputs(self) -> dict[str, Var]:
        pairs = zip(self._graph.outputs(), self._graph.output_vars(), strict=True)
        return {name: Var(self, var) for name, var in pairs}

    @staticmethod
    def _check_new(name: str, names: set[str]) -> None:
        if name in names:
            raise ValueError(f'"{name}" is defined twice')

    def _declare(self, var: _core.Var) -> Var:
        self._declared.add(var.name)
        return Var(self, var)

    def _own(self, given: Var | Sequence[Var]) -> list[_core.Var]:
        for var in as_list(given):
            if not isinstance(var, Var):
                raise TypeError(f"expected a var, not {type(var).__name__}")
            if var.graph is not self:
                raise ValueError(f"{var!r} belongs to another graph")
        return [var._var for var in as_list(given)]


def own_copy(source: Graph | PathLike | bytes) -> _core.Graph:
    """Returns a graph that no other thread can change while the GIL is released."""
    if isinstance(source, Graph):
        return source._graph.copy()
    if isinstance(source, bytes | bytearray | memoryview):
        return _core.Graph.parse(bytes(source))
    return _core.Graph.load(Path(source).absolute())  # The graph names its weights from this path.


def set_weights(graph: _core.Graph, path: PathLike) -> None:
    if kept := graph.set_weights(Path(path).absolute()):
        names = ", ".join(kept[:5]) + (f" and {len(kept) - 5} more" if len(kept) > 5 else "")
        warnings.warn(f"{path} lacks params, which keep their values: {names}", stacklevel=3)


def constant(graph: Graph, value: npt.ArrayLike, dtype: DTypeLike | None = None) -> Var:
    """A copy of `value`. It keeps its dtype if a var can have that, or becomes f32 or i64."""
    name = None if dtype is None else dtype_name(dtype)
    return Var(graph, graph._graph.constant(value, name, calling_line()))


def model(source: Graph | PathLike, inputs: Var | Sequence[Var], name: str) -> list[Var]:
    """Adds an ONNX model or another graph to the graph of `inputs`, and returns its outputs.

    Its params become NAME.PARAM, and calls with one name share them.
    """
    first = next(iter(as_list(inputs)), None)
    if not isinstance(first, Var):
        raise TypeError("a model needs a var as its input")
    graph = first.graph
    if isinstance(source, Graph):
        outputs = graph._graph.model(source._graph, name, graph._own(inputs))
    else:
        outputs = graph._graph.model(Path(source), name, graph._own(inputs))
    graph._declared.update(param.name for param in graph.params)
    return [Var(graph, var) for var in outputs]


def with_matches(loss: Operand, params: Sequence[Var | str]) -> list[Var]:
    """Replaces the patterns among an optimiser's params by the params that they match."""
    named = [param for param in as_list(params) if not isinstance(param, str)]
    patterns = [param for param in as_list(params) if isinstance(param, str)]
    if not patterns or not isinstance(loss, Var):
        return named
    graph = loss.graph
    ids = {var.id for var in graph._own(named)}
    matches = graph._graph.match_params(loss._var, patterns)
    return named + [Var(graph, var) for var in matches if var.id not in ids]


def grad(
    of: Var | Sequence[Var], wrt: Var | Sequence[Var], seeds: Var | Sequence[Var] = ()
) -> list[Var]:
    """The gradients of the sum of `of[i] * seeds[i]`, for each of `wrt`. A scalar needs no seed."""
    first = next(iter(as_list(of)), None)
    if not isinstance(first, Var):
        raise TypeError("grad needs a var to differentiate")
    graph = first.graph
    grads = graph._graph.grad(graph._own(of), graph._own(wrt), graph._own(seeds), calling_line())
    return [Var(graph, var) for var in grads]
