// Wraps the instructions with which a warp multiplies matrices of a half type on tensor cores. The
// whole warp must call each. The layouts are those of the PTX manual, in which a lane belongs to
// the quad g = lane / 4, and holds the pair of columns t = lane % 4.
#pragma once

#include <array>

#include "plait/runtime/cuda/packs.cuh"

namespace plait::internal::cuda {

// Holds four matrices of 8 by 8 halves. A lane has elements 2t and 2t + 1 of row g of each.
using FourMatrices = std::array<uint32_t, 4>;

// Loads four matrices from shared memory. Lane 8i + j gives the address of row j of matrix i.
template <bool kTransposed>
__device__ FourMatrices LoadMatrices(const void* row) {
#ifdef __CUDACC__
  FourMatrices m;
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
  return m;
#else
  return emulator::LoadMatrices(row, kTransposed);
#endif
}

// Adds a bᵀ to 16 by 8 sums. `a` is 16 by 16: its top left, bottom left, top right and bottom right
// quarters. `b` is 8 by 16: its left and right halves. A lane has sums 2t and 2t + 1 of row g in
// `top`, and those of row g + 8 in `bottom`.
template <class T>
__device__ void MultiplyMatrices(const FourMatrices& a, const std::array<uint32_t, 2>& b,
                                 float* top, float* bottom) {
  static_assert(kIsHalf<T>);
#ifdef __CUDACC__
#define PLAIT_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    PLAIT_MMA("f16");
  } else {
    PLAIT_MMA("bf16");
  }
#undef PLAIT_MMA
#else
  const std::array<float, 4> sums = emulator::MultiplyMatrices(
      a, b, {top[0], top[1], bottom[0], bottom[1]}, std::is_same_v<T, __nv_bfloat16>);
  std::copy_n(sums.data(), 2, top);
  std::copy_n(sums.data() + 2, 2, bottom);
#endif
}

// Rounds two neighbours in a row of a matrix, and returns them as a lane holds them.
template <class T>
__device__ uint32_t PairOf(const float* values) {
  Pack<T, 2> pair;
  NarrowTwo(values[0], values[1], &pair[0]);
  uint32_t bits = 0;
  memcpy(&bits, &pair, sizeof(bits));
  return bits;
}

}  // namespace plait::internal::cuda
