"""The tracer behind `tools/dev gpu-report` computes what kernels compute, and counts their work."""

import dataclasses
import os
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools/gpu"))
from report import benchmark, h100, recorder, sass  # noqa: E402
from report.memory import GlobalMemory  # noqa: E402
from report.sampling import TOLERANCE, Counter, count_exactly, estimate  # noqa: E402
from report.threads import Launch, TraceError, from_half, to_half  # noqa: E402
from report.tracer import Tracer  # noqa: E402

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_pipeline_primitives.h>
#include <mma.h>
#include <cstdint>

struct Args { void* out; const void* in; const void* other; int64_t count, step; uint8_t ops[8]; };
extern __shared__ uint4 shared[];
#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Args a)
#define FOR_EACH(i) \
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += gridDim.x * blockDim.x)
#define IN(T) static_cast<const T*>(a.in)
#define OUT(T) static_cast<T*>(a.out)

KERNEL(Divide) {
  FOR_EACH(i) {
    const int64_t x = IN(int64_t)[i], y = static_cast<const int64_t*>(a.other)[i];
    OUT(int64_t)[4 * i] = x / y;
    OUT(int64_t)[4 * i + 1] = __umul64hi(x, y);
    OUT(int64_t)[4 * i + 2] = (x >> (y & 63)) - x * y;
    OUT(int64_t)[4 * i + 3] = static_cast<int>(x) % static_cast<int>(y | 1);
  }
}

__device__ __noinline__ float Power(const Args& a, float x) { return powf(x, a.step); }

KERNEL(Interpret) {
  FOR_EACH(i) {
    float x = IN(float)[i];
    switch (a.ops[i % 8]) {
      case 0: x = expf(x); break;
      case 1: x = logf(x); break;
      case 2: x = tanhf(x); break;
      case 3: x = sqrtf(x); break;
      case 4: x = 3 / x; break;
      case 5: x = Power(a, x); break;
      case 6: x = sinf(x); break;
      case 7: x = __bfloat162float(__float2bfloat16(x)); break;
    }
    OUT(float)[i] = x;
  }
}

// A thread's rank among its warp's equal keys, the sum of its block, and the warp's odd keys.
KERNEL(Cooperate) {
  int* keys = reinterpret_cast<int*>(shared);
  const int thread = threadIdx.x, i = blockIdx.x * blockDim.x + thread;
  __pipeline_memcpy_async(keys + 1 + thread, IN(int) + i, 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  if (thread == 0) keys[0] = 0;
  __syncthreads();
  const int key = keys[1 + thread];
  int sum = key;
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (thread % 32 == 0) atomicAdd(keys, sum);
  __syncthreads();
  OUT(int)[3 * i] = __popc(__match_any_sync(~0U, key) & ((1U << thread % 32) - 1));
  OUT(int)[3 * i + 1] = keys[0];
  OUT(int)[3 * i + 2] = __popc(__ballot_sync(~0U, key % 2));
}

KERNEL(AddBias) {
  FOR_EACH(i) {
    float4 x = IN(float4)[i];
    x.x += static_cast<const float4*>(a.other)[i % 64].x;
    OUT(float4)[i] = x;
  }
}

KERNEL(Stride) { FOR_EACH(i) OUT(float)[i] = IN(float)[i * a.step]; }

// Like a causal row, each block copies more than the last, until it starts again.
KERNEL(Sawtooth) {
  for (int i = threadIdx.x; i < (blockIdx.x % a.step + 1) * 32; i += blockDim.x) {
    OUT(float)[blockIdx.x * 2048 + i] = IN(float)[blockIdx.x * 2048 + i];
  }
}

KERNEL(Banks) {
  reinterpret_cast<volatile int*>(shared)[threadIdx.x * a.step] = 1;
}

KERNEL(Exponentiate) {
  float x = threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < a.count; ++i) x = __expf(x);
  OUT(float)[threadIdx.x] = x;
}

// NVIDIA's own code chooses the layouts here. B is read both as it is and transposed.
KERNEL(Multiply) {
  using namespace nvcuda::wmma;
  for (int i = threadIdx.x; i < 64; i += 32) shared[i] = IN(uint4)[i];
  __syncthreads();
  const half* both = reinterpret_cast<const half*>(shared);
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<matrix_b, 16, 16, 16, half, col_major> transposed;
  fragment<accumulator, 16, 16, 16, float> sums;
  load_matrix_sync(left, both, 16);
  load_matrix_sync(right, both + 256, 16);
  load_matrix_sync(transposed, both, 16);
  fill_fragment(sums, 0);
  mma_sync(sums, left, right, sums);
  mma_sync(sums, left, transposed, sums);
  store_matrix_sync(OUT(float), sums, 16, mem_row_major);
}

KERNEL(Sleep) { __nanosleep(a.count); }
"""

OUT, IN, OTHER = (0x7F00_0000_0000 + (k << 32) for k in range(3))
RANDOM = np.random.default_rng(0)


def nvcc():
    return ["nvcc", "-ccbin", os.environ["CXX"].split()[-1], "-arch=sm_90"]


@unittest.skipUnless((ROOT / recorder.PROGRAM).exists(), "the build has no CUDA")
class Traced(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = Path(folder, "kernels.cu"), Path(folder, "kernels.cubin")
            source.write_text(SOURCE)
            flags = ["-cubin", "--jump-table-density=0"]
            subprocess.run([*nvcc(), *flags, source, "-o", cubin], check=True)
            cls.kernels = {kernel.name: kernel for kernel in sass.kernels_in_cubin(cubin)}
        os.chdir(ROOT)
        cls.plaits = recorder.find_kernels(Path("build/libkernels.a"))

    def launch(self, name, blocks, count=0, step=0, threads=128):
        arguments = struct.pack("<5q8B", OUT, IN, OTHER, count, step, *range(8))
        return Launch(self.kernels[name], blocks, threads, 1, 8192, arguments)

    def results(self, launch, shape, *inputs):
        memory = GlobalMemory()
        for address, values in zip([IN, OTHER], inputs, strict=False):
            memory.give(address, values.tobytes())
        count_exactly(launch, memory)
        dtype = inputs[0].dtype
        return memory.view(OUT, np.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def test_integer_arithmetic_is_exact(self):
        x, y = RANDOM.integers(-(2**63), 2**63, (2, 1000)) >> RANDOM.integers(0, 56, (2, 1000))
        y[y == 0] = 1
        got = self.results(self.launch("Divide", 3, 1000), (1000, 4), x, y)
        high = [int(a) * int(b) >> 64 for a, b in zip(x.view("u8"), y.view("u8"), strict=True)]
        np.testing.assert_array_equal(got[:, 0], (x - np.fmod(x, y)) // y)
        np.testing.assert_array_equal(got[:, 1].view("u8"), np.array(high, "u8"))
        np.testing.assert_array_equal(got[:, 2], (x >> (y & 63)) - x * y)
        np.testing.assert_array_equal(got[:, 3], np.fmod(x.astype("i4"), (y | 1).astype("i4")))

    def test_threads_part_at_a_jump_table_and_return_from_a_call(self):
        opcodes = {instruction.opcode for instruction in self.kernels["Interpret"].code}
        self.assertLessEqual({"BRX", "CALL"}, opcodes)
        x = RANDOM.uniform(0.1, 3, (100, 8)).astype("f4")
        got = self.results(self.launch("Interpret", 2, x.size, 3), x.shape, x)
        functions = [np.exp, np.log, np.tanh, np.sqrt, lambda x: 3 / x, lambda x: x**3, np.sin]
        for k, function in enumerate(functions):
            np.testing.assert_allclose(got[:, k], function(x[:, k].astype("f8")), rtol=1e-6)
        np.testing.assert_allclose(got[:, 7], x[:, 7], rtol=2**-8)
        self.assertFalse((got[:, 7].view("u4") & 0xFFFF).any())

    def test_threads_cooperate_in_warps_and_blocks(self):
        keys = RANDOM.integers(0, 9, (3, 4, 32), "i4")
        got = self.results(self.launch("Cooperate", 3), (*keys.shape, 3), keys)
        ranks = np.tril(keys[..., None] == keys[..., None, :], -1).sum(-1)
        np.testing.assert_array_equal(got[..., 0], ranks)
        self.assertTrue((got[..., 1] == keys.sum((1, 2), keepdims=True)).all())
        self.assertTrue((got[..., 2] == (keys % 2).sum(2, keepdims=True)).all())

    def test_tensor_cores_multiply_matrices(self):
        launch = self.launch("Multiply", 1, threads=32)
        self.assertIn("LDSM", {instruction.opcode for instruction in launch.kernel.code})
        for both in [RANDOM.integers(-9, 9, (2, 16, 16)), np.full((2, 16, 16), 3)]:
            got = self.results(launch, (16, 16), both.astype("f2").view("f4"))
            np.testing.assert_array_equal(got, both[0] @ (both[1] + both[0].T))
        issued = estimate(launch, GlobalMemory()).issued
        self.assertEqual(issued[h100.Pipe.MMA] * h100.MMA_FLOPS, 2 * 2 * 16**3)

    def test_a_sample_finds_the_bytes_of_a_loop_with_a_tail_and_counts_a_bias_once(self):
        for turns in [1.03, 1.5, 2.9]:
            count = int(turns * 8448 * 128)
            counts = estimate(self.launch("AddBias", 8448, count), GlobalMemory())
            self.assertAlmostEqual(counts.bytes / (32 * count + 1024), 1, delta=TOLERANCE)
            self.assertAlmostEqual(counts.ideal_bytes / counts.bytes, 1, delta=1e-3)

    def test_a_sample_of_uneven_blocks_knows_its_error(self):
        for period in [2, 8, 33]:
            counts = estimate(self.launch("Sawtooth", 8448, step=period), GlobalMemory())
            exact = 8448 * (period + 1) / 2 * 32 * 8
            self.assertLessEqual(counts.error, TOLERANCE)
            self.assertAlmostEqual(counts.bytes / exact, 1, delta=3 * counts.error)

    def test_scattered_loads_pay_for_whole_sectors(self):
        count = 4096 * 1024
        for step, bytes_read in [(1, 4), (2, 8), (8, 32), (64, 32)]:
            counts = Counter(GlobalMemory()).count(self.launch("Stride", 4096, count, step))
            self.assertEqual(counts.bytes, count * (bytes_read + 4))
            self.assertEqual(counts.ideal_bytes, 0)

    def test_bank_conflicts_take_more_passes(self):
        for step, passes in [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)]:
            counts = estimate(self.launch("Banks", 1, step=step, threads=32), GlobalMemory())
            self.assertEqual(counts.issued[h100.Pipe.LSU], passes)

    def test_a_loop_counts_at_each_turn(self):
        few, many = (
            estimate(self.launch("Exponentiate", 1000, turns), GlobalMemory()).issued
            for turns in [10, 30]
        )
        warps = 1000 * 4
        self.assertEqual(many[h100.Pipe.XU], 30 * warps)
        code = self.kernels["Exponentiate"].code
        jumps = {at: int(i.operands[-1].name) for at, i in enumerate(code) if i.opcode == "BRA"}
        (body,) = (at + 1 - target for at, target in jumps.items() if target < at)
        self.assertEqual((many - few)[h100.Pipe.ISSUE], 20 * body * warps)

    def test_what_it_cannot_follow_is_an_error(self):
        with self.assertRaisesRegex(TraceError, "NANOSLEEP.*not known"):
            estimate(self.launch("Sleep", 1), GlobalMemory())
        with self.assertRaisesRegex(TraceError, "STS.*out of bounds"):
            estimate(self.launch("Banks", 1, step=1000), GlobalMemory())

    def test_plaits_kernels_move_the_bytes_of_their_tensors(self):
        add, cast = recorder.records("add f32|cast to f32")
        for record in [add, cast]:
            moved = benchmark.count(record, self.plaits).total("bytes")
            self.assertAlmostEqual(moved / (3 * 2**29), 1, delta=TOLERANCE)

    def test_the_compiled_attention_is_right(self):
        """Emulated GPUs stand in for inline PTX. This runs that of the code without wgmma."""
        library = Path(self.enterContext(tempfile.TemporaryDirectory()), "attention.a")
        flags = ["-lib", "-std=c++20", "--expt-relaxed-constexpr", "--fmad=false", "-DNDEBUG"]
        flags += ["-Ibuild/include", f"-I{os.environ['CMAKE_PREFIX_PATH']}/include"]
        subprocess.run([*nvcc(), *flags, "ops/attention/cuda.cu", "-o", library], check=True)
        kernels = self.plaits | recorder.find_kernels(library)
        summary, launch = (
            Launch(
                kernels[call["kernel"]],
                *(call[key] for key in ["blocks", "width", "height", "shared_bytes"]),
                bytes.fromhex(call["arguments"]),
            )
            for call in recorder.records("padded attention bf16")[0]["calls"]
        )
        words = np.frombuffer(launch.arguments, np.int64)
        bits = to_half(RANDOM.normal(0, 1, (3, 2048, 64)), bfloat=True)
        hidden = (np.arange(2048) >= 200) | (RANDOM.random(2048) < 0.2)
        memory = GlobalMemory()
        # The arguments start with the addresses of q, k, v and the mask.
        addresses = dict.fromkeys(words[words >> 44 == 7])
        operands = [*bits.astype("u2"), np.tile(hidden, 4)]
        for at, values in zip(addresses, operands, strict=False):
            memory.give(int(at), values.tobytes())
        count_exactly(summary, memory)
        # The first block has the last 128 queries of the first head.
        tracer = Tracer(launch, np.arange(1), memory, exact=True)
        tracer.run()
        written = memory.view(int(tracer.traffic.begin[1::2].min()), 128 * 64 * 2)
        got = from_half(written.view("u2").astype("u4"), bfloat=True).reshape(128, 64)
        q, k, v = from_half(bits, bfloat=True).astype("f8")
        weights = np.exp(q[-128:] @ k.T / 8) * ~hidden
        np.testing.assert_allclose(got, weights @ v / weights.sum(1, keepdims=True), atol=2**-8)


class Limits(unittest.TestCase):
    def faults(self, *rows, least_bytes=10**9, flops=0):
        return benchmark.Benchmark("work", True, 1, least_bytes, flops, list(rows)).faults()

    def row(self, moved, pipe=h100.Pipe.ISSUE, per_byte=1):
        row = benchmark.Row("kernel", bytes=moved)
        row.issued[pipe] = per_byte * moved / 32
        return row

    def test_extra_bytes_fail(self):
        self.assertEqual(self.faults(self.row(1.04e9)), [])
        self.assertEqual(self.faults(self.row(1.06e9)), ["it moves 1.060 times the least bytes"])

    def test_a_busy_pipe_fails_even_beside_an_idle_kernel(self):
        # 132 multiprocessors at 1.755 GHz, over 3.35 TB/s, give each lane 0.0692 clocks a byte.
        for pipe, lanes in [(h100.Pipe.ISSUE, 128), (h100.Pipe.XU, 16)]:
            for share, faults in [(0.95, []), (1.05, ["it is not bound by memory"])]:
                busy = self.row(5e8, pipe, share * 0.0692 * lanes)
                self.assertEqual(self.faults(busy, self.row(5e8)), faults)

    def test_a_grid_of_few_blocks_has_only_their_multiprocessors(self):
        narrow = dataclasses.replace(self.row(1e9), multiprocessors=8)
        self.assertEqual(self.faults(narrow), ["it is not bound by memory"])

    def test_half_products_must_all_be_on_tensor_cores(self):
        for done, on_tensor_cores, passes in [(8, 8, True), (8, 4, False), (4, 4, False)]:
            row = benchmark.Row("cuBLASLt", flops=done, tensor_flops=on_tensor_cores)
            self.assertEqual(not self.faults(row, least_bytes=0, flops=8), passes)

    def test_occupancy_is_bound_by_threads_registers_or_shared_memory(self):
        self.assertEqual(h100.resident_blocks(256, 32, 0), 8)
        self.assertEqual(h100.resident_blocks(256, 33, 0), 6)
        self.assertEqual(h100.resident_blocks(256, 32, 113 << 10), 2)
        self.assertEqual(h100.resident_blocks(256, 32, 114 << 10), 1)
