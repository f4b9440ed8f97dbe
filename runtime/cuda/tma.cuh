// Wraps the tensor memory accelerator of sm_90, which copies a box of a tensor to shared memory on
// the order of one thread. An mbarrier counts the bytes that are still to come.
#pragma once

#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {

using Mbarrier = uint64_t;

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lets the accelerator and wgmma see what this thread has written to shared memory.
__device__ inline void FenceSharedWrites() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
#endif
}

// Has one thread of the block do the work, which is how the calls below must be made. In this form
// the compiler sees that the work is one lane's, and that what follows is the whole warp's.
template <class Work>
__device__ void AsLeader(const Work& work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (__shfl_sync(~0U, threadIdx.x, 0) != 0) return;
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  if (elected != 0) work();
  asm volatile("bar.warp.sync ~0;");
#else
  if (threadIdx.x == 0) work();
#endif
}

__device__ inline void InitBarrier([[maybe_unused]] Mbarrier* barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(SharedAddress(barrier)) : "memory");
#elif !defined(__CUDACC__)
  emulator::InitBarrier(barrier);
#endif
  FenceSharedWrites();
}

// Starts to copy the box whose corner has these coordinates, the innermost first. The box arrives
// with the 128-byte swizzle, and with zeros for what is outside the tensor.
__device__ inline void CopyBox([[maybe_unused]] void* to, [[maybe_unused]] const TmaDescriptor& map,
                               [[maybe_unused]] const std::array<int, 4>& at,
                               [[maybe_unused]] Mbarrier* barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile(
      "mbarrier.expect_tx.shared::cta.b64 [%2], %7;"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(SharedAddress(to)), "l"(&map), "r"(SharedAddress(barrier)), "r"(at[0]), "r"(at[1]),
        "r"(at[2]), "r"(at[3]), "n"(TmaDescriptor::kBox * TmaDescriptor::kBox * 2)
      : "memory");
#elif !defined(__CUDACC__)
  emulator::CopyBox(to, &map, at, barrier);
#endif
}

// Waits for the boxes that have been started with the barrier.
__device__ inline void AwaitBoxes([[maybe_unused]] Mbarrier* barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile(
      "{ .reg .b64 phase; .reg .pred done; mbarrier.arrive.shared::cta.b64 phase, [%0];"
      "again: mbarrier.try_wait.shared::cta.b64 done, [%0], phase; @!done bra again; }"
      :
      : "r"(SharedAddress(barrier))
      : "memory");
#elif !defined(__CUDACC__)
  emulator::AwaitBoxes(barrier);
#endif
}

}  // namespace plait::internal::cuda
