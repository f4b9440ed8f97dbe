// Turns a CUDA source that follows it into C++ whose kernels run on the emulated GPUs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>

namespace plait::emulator {

inline constexpr size_t kSharedBytes = 227 << 10;

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, const void* kernel,
                         std::span<const std::byte> arguments, std::function<void()> thread);

template <class Arguments>
cudaError_t Launch(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                   Arguments arguments) {
  static_assert(std::is_trivially_copyable_v<Arguments>);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&arguments);  // It may hold what looks like an address of the host.
#endif
  return LaunchKernel(*config, reinterpret_cast<const void*>(kernel),
                      std::as_bytes(std::span(&arguments, 1)), [=] { kernel(arguments); });
}

// Runs every block of a launch, one after another.
void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Only kernels call the functions below.
// Returns whether any thread of the block voted true.
bool Barrier(const char* file, int line, bool vote = false);
void WarpBarrier(const char* file, int line);
// Waits for the whole warp, and returns the value of each of its lanes.
const float* Share(unsigned lanes, float value);
int Lane();
void CopyLater(void* shared, const void* global, size_t bytes);
void CommitCopies();
void FinishCopies(size_t groups_left);
// These are ldmatrix.m8n8.x4 and mma.m16n8k16, which runtime/cuda/mma.cuh describes.
std::array<uint32_t, 4> LoadMatrices(const void* row, bool transposed);
std::array<float, 4> MultiplyMatrices(const std::array<uint32_t, 4>& a,
                                      const std::array<uint32_t, 2>& b,
                                      const std::array<float, 4>& c, bool bfloat);

// These are the instructions of sm_90a, which runtime/cuda/wgmma.cuh and tma.cuh describe.
struct GroupProduct {
  const std::array<uint32_t, 4>* registers =
      nullptr;  // If this is null, `a` describes the left side.
  uint64_t a = 0, b = 0;
  int columns = 0;
  bool adds = true;
  bool transposes_b = false;
};
void MultiplyAsGroup(const GroupProduct& product, bool bfloat, float* top, float* bottom);
uint32_t SharedAddress(const void* shared);
void InitBarrier(uint64_t* barrier);
void CopyBox(void* to, const void* map, const std::array<int, 4>& corner, const uint64_t* barrier);
void AwaitBoxes(const uint64_t* barrier);

}  // namespace plait::emulator

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
inline uint3 threadIdx, blockIdx, blockDim, gridDim;

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
// Only dynamic shared memory is emulated. A local variable cannot be weak, so that fails to
// compile.
#define __shared__ __attribute__((weak))
#define __launch_bounds__(...)
#define __grid_constant__
#define __syncthreads() plait::emulator::Barrier(__FILE__, __LINE__)
#define __syncthreads_or(vote) plait::emulator::Barrier(__FILE__, __LINE__, vote)
#define __syncwarp() plait::emulator::WarpBarrier(__FILE__, __LINE__)
#define cudaLaunchKernelEx plait::emulator::Launch

inline float __shfl_xor_sync(unsigned lanes, float value, int distance) {
  const float* values = plait::emulator::Share(lanes, value);
  return values[plait::emulator::Lane() ^ distance];
}

inline float __shfl_sync(unsigned lanes, float value, int source, int width) {
  const float* values = plait::emulator::Share(lanes, value);
  return values[plait::emulator::Lane() / width * width + source % width];
}

inline bool __any_sync(unsigned lanes, bool vote) {
  const float* votes = plait::emulator::Share(lanes, vote ? 1 : 0);
  return std::ranges::count(std::span(votes, 32), 1.0F) > 0;
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(uint64_t{high} << 32 | low);
  uint32_t result = 0;
  for (int k = 0; k < 4; ++k) result |= uint32_t{bytes[selector >> 4 * k & 7]} << 8 * k;
  return result;
}
inline void __stwb(uint4* to, uint4 bits) { *to = bits; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

#define _CUDA_PIPELINE_PRIMITIVES_H_
inline void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes) {
  plait::emulator::CopyLater(shared, global, bytes);
}
inline void __pipeline_commit() { plait::emulator::CommitCopies(); }
inline void __pipeline_wait_prior(size_t left) { plait::emulator::FinishCopies(left); }
inline size_t __cvta_generic_to_shared(const void* at) {
  return plait::emulator::SharedAddress(at);
}
// NOLINTEND(bugprone-reserved-identifier)
