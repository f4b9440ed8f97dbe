// Wraps the instructions of sm_90a with which four warps multiply matrices of a half type together.
// They read shared memory themselves, and work while the warps go on. All four must call each.
#pragma once

#include "plait/runtime/cuda/mma.cuh"
#include "plait/runtime/cuda/tma.cuh"

namespace plait::internal::cuda {

// This tells whether the code that is being compiled may use them, and tma.cuh.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(PLAIT_EMULATE_WGMMA)
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Describes a matrix in shared memory whose rows have the 128-byte swizzle. Its groups of eight
// rows are adjacent, and its slabs of 64 columns are `slab_bytes` apart.
struct MatrixDescriptor {
  __device__ MatrixDescriptor(const void* first, int slab_bytes)
      : low((SharedAddress(first) & 0x3FFFF) / 16 | slab_bytes / 16 << 16) {}

  __device__ uint64_t MovedBy(int bytes) const {
    constexpr uint64_t kSwizzle = uint64_t{1} << 62, kGroupBytes = 1024;
    return kSwizzle | kGroupBytes / 16 << 32 | (low + bytes / 16);
  }

  uint32_t low;
};

// Keeps the compiler from moving a use of this register across the instructions below.
__device__ inline void Pin([[maybe_unused]] float& sum) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("" : "+f"(sum) : : "memory");
#endif
}

// Runs `issue`, which starts products. Their operands must be left alone until `AwaitProducts`.
template <class Issue>
__device__ void StartProducts(const Issue& issue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
#else
  issue();
#endif
}

__device__ inline void AwaitProducts() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
#endif
}

// An instruction names each of its 32 or 64 registers of sums.
#define PLAIT_SUMS_4(j) "+f"(top[j]), "+f"(top[(j) + 1]), "+f"(bottom[j]), "+f"(bottom[(j) + 1])
#define PLAIT_SUMS_16(j) \
  PLAIT_SUMS_4(j), PLAIT_SUMS_4((j) + 2), PLAIT_SUMS_4((j) + 4), PLAIT_SUMS_4((j) + 6)
#define PLAIT_SUMS_N64 PLAIT_SUMS_16(0), PLAIT_SUMS_16(8)
#define PLAIT_SUMS_N128 PLAIT_SUMS_N64, PLAIT_SUMS_16(16), PLAIT_SUMS_16(24)
#define PLAIT_TEN(t)                                                                       \
  ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t \
  "8, %" #t "9"
#define PLAIT_LIST_N64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9" PLAIT_TEN(1) PLAIT_TEN(2) ", %30, %31"
#define PLAIT_LIST_N128                                                  \
  PLAIT_LIST_N64 ", %32, %33, %34, %35, %36, %37, %38, %39" PLAIT_TEN(4) \
      PLAIT_TEN(5) ", %60, %61, %62, %63"
#define PLAIT_WGMMA_OF(type, n, adds, operands, ...)                           \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds                    \
               ", 0; "                                                         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" PLAIT_LIST_N##n "}, " operands "; }"                       \
               : PLAIT_SUMS_N##n                                               \
               : __VA_ARGS__)
#define PLAIT_WGMMA(...)                     \
  if constexpr (std::is_same_v<T, __half>) { \
    PLAIT_WGMMA_OF("f16", __VA_ARGS__);      \
  } else {                                   \
    PLAIT_WGMMA_OF("bf16", __VA_ARGS__);     \
  }

// These start to add to 64 by `kColumns` sums. Warp w has rows 16w on, and a lane's `top` and
// `bottom` are as in `MultiplyMatrices`, for each eight columns in turn.

// Adds a bᵀ, or if `adds` is false, replaces the sums by it. Both matrices have 16 columns.
template <class T, int kColumns>
__device__ void StartDots(uint64_t a, uint64_t b, bool adds, float* top, float* bottom) {
  static_assert(kIsHalf<T> && (kColumns == 64 || kColumns == 128));
#ifdef __CUDACC__
  if constexpr (kColumns == 64) {
    PLAIT_WGMMA(64, "%34", "%32, %33, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(uint32_t{adds}))
  } else {
    PLAIT_WGMMA(128, "%66", "%64, %65, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(uint32_t{adds}))
  }
#else
  emulator::MultiplyAsGroup({.a = a, .b = b, .columns = kColumns, .adds = adds},
                            std::is_same_v<T, __nv_bfloat16>, top, bottom);
#endif
}

// Adds a b. Each warp has its rows of `a` as in `MultiplyMatrices`, and `b` has 16 rows.
template <class T, int kColumns>
__device__ void StartProduct(const FourMatrices& a, uint64_t b, float* top, float* bottom) {
  static_assert(kIsHalf<T> && (kColumns == 64 || kColumns == 128));
#ifdef __CUDACC__
  if constexpr (kColumns == 64) {
    PLAIT_WGMMA(64, "1", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                "r"(a[2]), "r"(a[3]), "l"(b))
  } else {
    PLAIT_WGMMA(128, "1", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                "r"(a[2]), "r"(a[3]), "l"(b))
  }
#else
  emulator::MultiplyAsGroup({.registers = &a, .b = b, .columns = kColumns, .transposes_b = true},
                            std::is_same_v<T, __nv_bfloat16>, top, bottom);
#endif
}

}  // namespace plait::internal::cuda
