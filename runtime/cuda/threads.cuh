// Distributes work over a kernel's threads, and reduces across them.
#pragma once

#include "plait/runtime/cuda/launch.h"

// All shared memory is dynamic, and this is where it starts.
extern __shared__ __align__(1024) uint4 plait_shared_memory[];

namespace plait::internal::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostThreads = 1024;
inline constexpr unsigned kAllLanes = ~0U;

template <class T = std::byte>
__device__ T* Shared() {
  return reinterpret_cast<T*>(plait_shared_memory);
}

// Returns the grid for a kernel that gives each thread items of its own.
inline Grid GridFor(int64_t items) { return {CeilDiv(items, Grid().width)}; }

template <class Visit>
__device__ void ForEachItem(int64_t count, const Visit& visit) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  PLAIT_ROLLED
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) {
    visit(i);
  }
}

// A team is the threads of a block that share `threadIdx.y`; their number is a power of two. This
// calls `visit(task, real)`. Every team of a block makes the same calls, so that all reach each
// barrier: one that has no task left gets the last again, and `real` is false.
template <class Visit>
__device__ void ForEachTask(int64_t count, const Visit& visit) {
  const int64_t teams = int64_t{gridDim.x} * blockDim.y;
  PLAIT_ROLLED
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < count; first += teams) {
    const int64_t task = first + threadIdx.y;
    visit(task < count ? task : count - 1, task < count);
  }
}

// Distributes the indices below `count` over the threads of a team, each time in the same way.
template <class Index, class Visit>
__device__ void ForEachInTeam(Index count, const Visit& visit) {
  for (auto i = static_cast<Index>(threadIdx.x); i < count; i += static_cast<Index>(blockDim.x)) {
    visit(i);
  }
}

template <class Combine>
__device__ float FoldLanes(float value, int lanes, Combine combine) {
  PLAIT_UNROLLED
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// `FoldTeam` uses this many bytes at the start of shared memory.
inline constexpr int64_t kTeamBytes = kMostThreads / kWarp * sizeof(float);

// Gives every thread the fold of its team's values, in a fixed order. The whole block must call it.
template <class Combine>
__device__ float FoldTeam(float value, Combine combine) {
  const auto team = static_cast<int>(blockDim.x);
  if (team <= kWarp) return FoldLanes(value, team, combine);
  const int warps = team / kWarp;
  float* by_warp = Shared<float>() + size_t{threadIdx.y} * warps;
  value = FoldLanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = by_warp[threadIdx.x & (warps - 1)];
  __syncthreads();
  return FoldLanes(value, warps, combine);
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// It ignores a NaN.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

}  // namespace plait::internal::cuda
