"""GPU arrays in Python, on emulated GPUs, whose streams run as late as they may."""

import ctypes
import os
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import plait
from numpy.testing import assert_array_equal

EMULATOR = Path(__file__).resolve().parents[2] / "build/tests/emulator/libplait.so"
X = np.arange(12, dtype=np.float32).reshape(6, 2)
Pointer = ctypes.c_void_p


def cuda(function, *arguments):
    assert getattr(ctypes.CDLL(EMULATOR), function)(*arguments) == 0, function


def made_by(function, *arguments):
    handle = Pointer()
    cuda(function, ctypes.byref(handle), *arguments)
    return handle


class GpuArray:
    """An array of a framework that works on a non-blocking stream, as PyTorch does."""

    def __init__(self):
        self.stream, self.size = None, ctypes.c_size_t(X.nbytes)
        self.data, self.pinned = (
            made_by("cudaMalloc", self.size),
            made_by("cudaHostAlloc", self.size, 0),
        )
        self.host = np.ctypeslib.as_array(
            ctypes.cast(self.pinned, ctypes.POINTER(ctypes.c_float)), X.shape
        )

    def write(self, values):
        """The copy is only queued, behind others, so a run that does not wait gets ahead of it."""
        self.host[:] = values
        ballast = made_by("cudaMalloc", self.size)
        for to in [ballast] * 200 + [self.data]:
            cuda("cudaMemcpyAsync", to, self.pinned, self.size, 1, self.stream)

    def read(self):
        cuda("cudaMemcpyAsync", self.pinned, self.data, self.size, 2, self.stream)
        while ctypes.CDLL(EMULATOR).cudaStreamQuery(self.stream):
            pass
        return self.host

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        event = made_by("cudaEventCreateWithFlags", 2)
        cuda("cudaEventRecord", event, self.stream)
        cuda("cudaStreamWaitEvent", Pointer(stream), event, 0)
        # A DLTensor starts with its data and the type of its device.
        capsule, pointer_of = self.host.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype = Pointer
        tensor = pointer_of(ctypes.py_object(capsule), b"dltensor")
        Pointer.from_address(tensor).value = self.data.value
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule


def use_gpus():
    graph = plait.Graph({"dp": 2})
    graph.output("y", graph.input("x", "f32", ["n", 2], placement={"dp": plait.Shard(0)}) * 2)
    session = plait.Session(graph, devices="cuda:0,cuda:1")
    cuda("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", 0))
    x, y = GpuArray(), GpuArray()
    assert_array_equal(session.run({"x": X})["y"], 2 * X)
    for i in range(1, 12):  # Each emulated stream has a speed of its own, so some will lag.
        stream = x.stream = y.stream = made_by("cudaStreamCreateWithPriority", 1, 0)
        x.write(X + i)
        assert_array_equal(session.run({"x": x})["y"], 2 * (X + i))
        x.write(X * i)
        y.write(0)
        session.run({"x": x}, out={"y": y})
        assert_array_equal(y.read(), 2 * i * X)

    bound = session.bind({"x": x}, {"y": y})
    streams = {0: stream.value}
    for i, run in enumerate(
        [bound.run, lambda: bound.run(streams=streams), lambda: bound.enqueue(streams)]
    ):
        x.write(X - i)
        run()
        assert_array_equal(y.read(), 2 * (X - i))
    bound.wait()

    providers = [("CUDAExecutionProvider", {"device_id": 3}), "CPUExecutionProvider"]
    model = plait.InferenceSession(graph.to_json().encode(), providers=providers)
    assert list(model.session.plan({"n": 1}).report["device_bytes"])[-1] == "cuda:3"
    assert_array_equal(model.run(None, {"x": X}), [2 * X])
    unittest.TestCase().assertRaisesRegex(ValueError, "cuda:0", plait.Session(graph).run, {"x": x})


@unittest.skipUnless(EMULATOR.exists(), "this build has no CUDA")
class EmulatedGpus(unittest.TestCase):
    def test_runs_keep_the_order_of_the_callers_stream(self):
        environment = {**os.environ, "LD_PRELOAD": str(EMULATOR)}
        done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr.decode())


if __name__ == "__main__":
    use_gpus()
