"""Compiles and runs graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy.typing as npt

from plait import _core
from plait._arrays import mark_written
from plait.graph import Graph, PathLike, Quantization, choose, own_copy, set_weights, whole
from plait.placement import Placement, declared
from plait.plan import Plan
from plait.var import DTypeLike, as_list, dtype_name


class CacheStats(NamedTuple):
    plans: int
    bytes: int


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout cannot be {timeout}")


def run_settings(
    timeout: float | None = None,
    stop: _core.Stop | None = None,
    trace: PathLike | None = None,
    stop_at_nan: bool = False,
    streams: Mapping[int, int] = {},
) -> _core.RunSettings | None:
    if timeout is None and stop is None and trace is None and not stop_at_nan and not streams:
        return None
    check_timeout(timeout)
    if not isinstance(stop, _core.Stop | None):
        raise TypeError(f"stop must be a plait.Stop, not {type(stop).__name__}")
    return _core.RunSettings(timeout, stop, trace, bool(stop_at_nan), dict(streams))


def _declarations(graph: _core.Graph) -> list[_core.Declaration]:
    return graph.inputs() + graph.params() + graph.states()


def _place(graph: _core.Graph, placements: Mapping[str, Placement | int]) -> None:
    for pattern, placement in placements.items():
        # If nothing matches, the graph refuses the pattern as an unknown name.
        for name in graph.match_declared(pattern) or [pattern]:
            graph.place(name, declared(placement))


class Session:
    """A graph that is ready to run. Any number of threads may run it at once.

    Args:
        graph: A `Graph`, or the path or the bytes of a graph file or an ONNX model.
        mesh: New sizes of mesh axes, as in `{"dp": 2}`.
        placements: Placements for the inputs, params and states that match each glob.
        auto_shard: Whether Plait chooses the other placements, over the axes "dp", "tp" and "sp".
            By default it does if `mesh` is given and nothing is placed.
        devices: "cpu" or "cuda:N", dealt to the mesh's positions in turn. The default is the CPU.
        threads: The number of CPU threads, with the caller's, or `SharedThreads` that other
            sessions have too. The default is all that are allowed.
        max_memory: The bytes that a run may need on each device. The default is what it has.
        dims: Fixed sizes of named dims.
        weights: A tensor file, whose tensors win over the graph's own weights and values.
        checkpoint: A file from `save`, which supplies every param.
        quantize: The format to which the weights of matrix products are quantised as they load.
        precision: With "bf16" or "f16", an f32 graph computes its products in that type.
        micro_batch: Whatever treats rows independently runs this many at a time. The results and
            the gradients are still those of the whole batch.
        fully_shard: Whether the params, their gradients and the optimisers' state are split over
            the mesh axis "dp".
        reproducible: Whether every mesh and placement gives the bits of one device.
        for_generation: Whether a language model keeps its cache as state, for a `Generator`.
        required_inputs: Optional inputs of an ONNX model that every run will be fed.
        missing_param: Supplies a param that has no value and is not in the weights.
        processes: The processes that share the mesh.
        cache_bytes: A bound on the plans and the memory that are kept for later runs.
        fuse: If it is false, fused operators run as their decompositions.
        join_kernels: If it is false, each kernel runs by itself.
        transport, capture, tf32, sm_margins: How GPUs exchange data, when their work is captured as
            CUDA graphs, whether f32 products may round, and how many multiprocessors the norms
            leave free in the forward and the backward pass.
    """

    def __init__(
        self,
        graph: Graph | PathLike | bytes,
        *,
        mesh: Mapping[str, int] | None = None,
        placements: Mapping[str, Placement | int] = {},
        auto_shard: bool | None = None,
        devices: str | Sequence[str] | None = None,
        threads: int | _core.SharedThreads | None = None,
        max_memory: float | None = None,
        dims: Mapping[str, int] = {},
        weights: PathLike | None = None,
        checkpoint: PathLike | None = None,
        quantize: Quantization | None = None,
        precision: DTypeLike | None = None,
        micro_batch: int | None = None,
        fully_shard: bool = False,
        reproducible: bool = False,
        for_generation: bool = False,
        required_inputs: Iterable[str] = (),
        missing_param: Callable[[_core.Declaration], npt.ArrayLike] | None = None,
        processes: _core.Processes | None = None,
        cache_bytes: float | None = None,
        fuse: bool = True,
        join_kernels: bool = True,
        transport: Literal["auto", "copy", "nccl"] = "auto",
        capture: Literal["auto", "on", "off"] = "auto",
        tf32: bool = False,
        sm_margins: tuple[int, int] = (0, 0),
    ) -> None:
        options = _core.SessionOptions()
        options.devices = devices.split(",") if isinstance(devices, str) else list(devices or [])
        if isinstance(threads, _core.SharedThreads):
            options.shared_threads = threads
        else:
            options.threads = whole("threads", threads)
        options.max_memory = whole("max_memory", max_memory)
        options.dims = dict(dims)
        options.processes = processes
        options.cache_bytes = None if cache_bytes is None else whole("cache_bytes", cache_bytes)
        options.micro_batch = whole("micro_batch", micro_batch)
        options.fully_shard = bool(fully_shard)
        options.reproducible = bool(reproducible)
        options.fuse = bool(fuse)
        options.join_kernels = bool(join_kernels)
        options.cuda = _core.CudaOptions(
            choose("transport", transport, _core.Transport),
            choose("capture", capture, _core.Capture),
            bool(tf32),
            *sm_margins,
        )
        if checkpoint is not None:
            options.set_checkpoint(Path(checkpoint).absolute())
        if quantize is not None:
            options.set_quantize(choose("quantize", quantize, _core.Quantization))
        if precision is not None:
            options.set_precision(dtype_name(precision))
        if missing_param is not None:
            options.set_missing_param(missing_param)

        core = own_copy(graph)
        for axis, size in (mesh or {}).items():
            core.set_mesh_axis(axis, whole(f"mesh axis {axis}", size))
        if weights is not None:
            set_weights(core, weights)
        if required := set(as_list(required_inputs)):
            core.require_inputs(required)
        if for_generation:
            core.convert_for_generation()
        _place(core, placements)
        if auto_shard is None:
            splits = any(size > 1 for size in (mesh or {}).values())
            auto_shard = splits and not any(each.placed for each in _declarations(core))
        if auto_shard:
            core.auto_shard(dict(dims))
        self._hold(_core.Session(core, options))

    def _hold(self, session: _core.Session) -> Session:
        self._session = session
        self._names = [output.name for output in session.outputs()]
        return self

    @property
    def inputs(self) -> list[_core.Declaration]:
        return self._session.inputs()

    @property
    def outputs(self) -> list[_core.Declaration]:
        return self._session.outputs()

    @property
    def states(self) -> list[_core.Declaration]:
        return self._session.states()

    def run(
        self,
        inputs: Mapping[str, Any] = {},
        outputs: Sequence[str] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        state: _core.State | None = None,
        dims: Mapping[str, int] | None = None,
        timeout: float | None = None,
        stop: _core.Stop | None = None,
        trace: PathLike | None = None,
        stop_at_nan: bool = False,
    ) -> dict[str, Any]:
        """Runs the graph, and returns its outputs by name, as new NumPy arrays.

        Args:
            inputs: NumPy arrays, PyTorch tensors or anything else that has DLPack, on the host or
                a GPU. They are read in place if they are dense and have the declared dtypes.
            outputs: The names of the outputs to compute. The default is all. A graph with updates
                takes its step whichever they are, unless you use `without_updates`.
            out: Arrays of your own, which some outputs are written to and returned as.
            state: The states to use, from `new_state`. The default is a new copy.
            dims: The sizes of named dims that no input has.
            timeout: The seconds after which the run raises `TimeoutError`.
            stop: Once this is set, the run raises `Cancelled`.
            trace: A file for a timeline of the run, which Perfetto opens.
            stop_at_nan: Whether the first kernel that makes a NaN raises `FloatingPointError`.
        """
        if type(inputs) is not dict:
            inputs = dict(inputs)
        if (
            outputs is None
            and timeout is None
            and not (out or state or dims or stop or trace or stop_at_nan)
        ):
            return self._session.run_all(inputs)
        names = self._names if outputs is None else as_list(outputs)
        if not names and not out:
            raise ValueError("no output is asked for")
        new = [name for name in names if name not in out] if out else names
        mark_written((out or {}).values())
        arrays = self._session.run(
            inputs,
            new,
            dict(out) if out else None,
            dict(dims) if dims else None,
            state,
            run_settings(timeout, stop, trace, stop_at_nan),
        )
        results = dict(zip(new, arrays, strict=True))
        return {**dict.fromkeys(names), **results, **out} if out else results

    def bind(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any],
        *,
        state: _core.State | None = None,
        dims: Mapping[str, int] = {},
    ) -> BoundRun:
        """Returns a run that reads `inputs` and writes `out` in place, each time that it is run."""
        run = self._session.bind(dict(inputs), dict(out), dict(dims), state)
        return BoundRun(run, list(out.values()))

    def new_state(self, dims: Mapping[str, int] = {}) -> _core.State:
        """Returns a copy of the graph's states, all zeros. `dims` sizes their shapes."""
        return self._session.new_state(dict(dims))

    def plan(self, dims: Mapping[str, int] = {}) -> Plan:
        """Returns what a run with these sizes of the named dims would do."""
        return Plan(self._session.explain(dict(dims)))

    def warm_up(self, dims: Mapping[str, int] = {}) -> None:
        """Prepares the plan and the memory for runs of these sizes. It changes no param."""
        self._session.warm_up(dict(dims))

    def cache_stats(self) -> CacheStats:
        return CacheStats(*self._session.cache_stats())

    @property
    def updates(self) -> bool:
        """Whether each run is a step that changes params."""
        return self._session.updates()

    def without_updates(self) -> Session:
        """Returns a session on the same params, whose runs do not change them."""
        return Session.__new__(Session)._hold(self._session.without_updates())

    def params(self) -> dict[str, npt.NDArray[Any]]:
        """Returns a copy of every param, with an optimiser's state."""
        return self._session.params()

    def save(
        self, path: PathLike, *, weights_only: bool = False, metadata: Mapping[str, object] = {}
    ) -> None:
        """Saves a checkpoint, or only the weights, as safetensors: completely or not at all."""
        self._session.save(path, bool(weights_only), {key: str(x) for key, x in metadata.items()})

    def export(self, path: PathLike, model: str = "", *, like: PathLike | None = None) -> None:
        """Saves the graph, or its model of that name, with tuned weights, as ONNX or safetensors.

        With `like`, the file has the names and layouts of that original checkpoint. Call it once
        before training too, to learn early if a trained param has no place there.
        """
        self._session.export(path, model, "" if like is None else os.fspath(like))


class BoundRun:
    """A run whose arrays are in place, so that repeating it allocates nothing.

    `streams` maps the number of a GPU to the handle of a CUDA stream, such as PyTorch's
    `torch.cuda.current_stream().cuda_stream`.
    """

    def __init__(self, run: _core.BoundRun, out: list[object]) -> None:
        self._run = run
        self._out = out

    def run(
        self,
        *,
        timeout: float | None = None,
        stop: _core.Stop | None = None,
        streams: Mapping[int, int] = {},
    ) -> None:
        """Runs after the work on `streams`, or on a GPU that has none here, after all its work."""
        mark_written(self._out)
        self._run.run(run_settings(timeout, stop, streams=streams))

    def enqueue(self, streams: Mapping[int, int]) -> None:
        """Queues the run on these streams, and returns at once. All its arrays must be on GPUs."""
        mark_written(self._out)
        self._run.enqueue(_core.RunSettings(None, None, None, False, dict(streams)))

    def wait(self, *, timeout: float | None = None, stop: _core.Stop | None = None) -> None:
        """Waits for the runs that were queued, and raises the error of any that failed."""
        self._run.wait(run_settings(timeout, stop))
