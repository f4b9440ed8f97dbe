"""Runs an ONNX model with the calls of ONNX Runtime, so that a program changes only its import."""

import dataclasses
import enum
import logging
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from plait import _core
from plait.graph import Graph, PathLike
from plait.session import Session, run_settings
from plait.var import as_list

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
ONNX_TYPES = {
    "bf16": "bfloat16",
    "bool": "bool",
    "f16": "float16",
    "f32": "float",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True)
class SessionOptions:
    """The first two fields set `threads` and `fuse`. The others change nothing in Plait."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _dims: dict[str, int] = dataclasses.field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These entries tune ONNX Runtime's own executor, so Plait ignores them."""


class RunOptions:
    """Setting `terminate`, on any thread, cancels the runs that have these options."""

    def __init__(self) -> None:
        self._stop = _core.Stop()
        self.log_severity_level = -1

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These entries tune ONNX Runtime's own executor, so Plait ignores them."""

    @property
    def terminate(self) -> bool:
        return self._stop.is_set()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._stop.set()
        elif self.terminate:
            self._stop = _core.Stop()


@dataclasses.dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str]


def _described(declarations: list[_core.Declaration]) -> list[NodeArg]:
    return [NodeArg(d.name, f"tensor({ONNX_TYPES[d.dtype]})", d.shape) for d in declarations]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if len(_core.available_devices()) > 1 else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "plait", from 0 for everything to 4 for only the fatal."""
    logging.getLogger("plait").setLevel(logging.DEBUG + 10 * severity)


def disable_telemetry_events() -> None:
    """Plait has no telemetry."""


def _device_for(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]]) -> str:
    for provider, given in zip(providers, options or [{}] * len(providers), strict=True):
        name, given = (provider, given) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name in get_available_providers():
            return f"cuda:{given.get('device_id', 0)}"
        reasons = _core.unusable_gpus() if name == CUDA else []
        warnings.warn("; ".join([f"{name} is not available", *reasons]), stacklevel=3)
    return "cpu"


class InferenceSession:
    """A model that is ready to run. Further keyword arguments are those of `Session`."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._sess_options = sess_options or SessionOptions()
        self._options = {
            "threads": self._sess_options.intra_op_num_threads,
            "fuse": self._sess_options.graph_optimization_level != 0,
            "devices": _device_for(providers or [], provider_options or []),
            "dims": dict(self._sess_options._dims),
            **options,
        }
        graph = Graph.load(path_or_bytes)
        self._required = frozenset(as_list(self._options.pop("required_inputs", ())))
        self.session = Session(graph, required_inputs=self._required, **self._options)
        self._run = self.session._session.run
        # A run that feeds optional inputs needs a session that was compiled for those.
        self._optional = frozenset(graph._graph.optional_inputs()) - self._required
        self._graph = graph if self._optional else Graph()
        self._variants: dict[frozenset[str], Session] = {}
        self._compiling = threading.Lock()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Returns the named outputs, or all of them, as NumPy arrays."""
        run = self._run
        if self._optional and (fed := self._optional.intersection(input_feed)):
            run = self._variant(fed)._session.run
        feed = input_feed if type(input_feed) is dict else dict(input_feed)
        settings = None if run_options is None else run_settings(stop=run_options._stop)
        return run(feed, output_names or None, None, None, None, settings)

    def _variant(self, fed: frozenset[str]) -> Session:
        with self._compiling:
            if fed not in self._variants:
                self._variants[fed] = Session(
                    self._graph, required_inputs=fed | self._required, **self._options
                )
            return self._variants[fed]

    def get_inputs(self) -> list[NodeArg]:
        return _described(self.session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _described(self.session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _described([param for param in self._graph.params if param.name in self._optional])

    def get_providers(self) -> list[str]:
        return [CUDA, CPU] if "cuda" in str(self._options["devices"]) else [CPU]

    def get_session_options(self) -> SessionOptions:
        return self._sess_options
