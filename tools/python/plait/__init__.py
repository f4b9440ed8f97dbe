"""Plait runs a dataflow graph, forward and backward, on a mesh of CPU cores and GPUs.

`InferenceSession` runs an ONNX model with the calls of ONNX Runtime. `Session` has all of Plait's
options, and also runs a `Graph` that is built with the functions of this module.
"""

from plait import _core
from plait._core import Declaration as Declaration
from plait._core import Device as Device
from plait._core import MemoryBudget as MemoryBudget
from plait._core import Processes as Processes
from plait._core import SharedThreads as SharedThreads
from plait._core import State as State
from plait._core import Stop as Stop
from plait._core import available_devices as available_devices
from plait._core import unusable_gpus as unusable_gpus
from plait._reporting import Cancelled as Cancelled
from plait._reporting import LimitError as LimitError
from plait.batcher import Batcher as Batcher
from plait.batcher import Request as Request
from plait.generator import Generator as Generator
from plait.graph import Graph as Graph
from plait.graph import constant as constant
from plait.graph import grad as grad
from plait.graph import model as model
from plait.inference_session import *  # noqa: F403
from plait.operators import *  # noqa: F403
from plait.placement import Partial as Partial
from plait.placement import Shard as Shard
from plait.plan import Plan as Plan
from plait.session import BoundRun as BoundRun
from plait.session import Session as Session
from plait.var import Dim as Dim
from plait.var import Var as Var

__version__ = _core.version()
