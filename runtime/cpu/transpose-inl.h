// Transposes a square of floats in registers.
#if defined(PLAIT_RUNTIME_CPU_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_RUNTIME_CPU_TRANSPOSE_INL_H_
#undef PLAIT_RUNTIME_CPU_TRANSPOSE_INL_H_
#else
#define PLAIT_RUNTIME_CPU_TRANSPOSE_INL_H_
#endif

#include <array>
#include <bit>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

// Each round of shuffles moves one bit of a vector's index into the index of its lanes.
HWY_INLINE void TransposeSquare(std::array<Vec, kLanes>& square) {
  Unrolled<std::countr_zero(uint64_t{kLanes})>([&]([[maybe_unused]] int64_t round) PLAIT_SIMD {
    std::array<Vec, kLanes> next;
    Unrolled<kLanes / 2>([&](int64_t i) PLAIT_SIMD {
      const Vec x = square[i];
      const Vec y = square[i + kLanes / 2];
      if constexpr (kLanes == 8) {
        // AVX2 has no instruction that interleaves whole vectors.
        next[2 * i] =
            round == 0 ? hn::ConcatLowerLower(kFloats, y, x) : hn::InterleaveLower(kFloats, x, y);
        next[2 * i + 1] =
            round == 0 ? hn::ConcatUpperUpper(kFloats, y, x) : hn::InterleaveUpper(kFloats, x, y);
      } else {
        next[2 * i] = hn::InterleaveWholeLower(kFloats, x, y);
        next[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, x, y);
      }
    });
    Unrolled<kLanes>([&](int64_t i) PLAIT_SIMD { square[i] = next[i]; });
  });
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
