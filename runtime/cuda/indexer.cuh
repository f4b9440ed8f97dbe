// Maps an element's index to its address, with no division.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {

// A GPU has no instruction that divides, so this multiplies by a reciprocal. It is exact for every
// dividend that is not negative (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) {
    const uint64_t value = std::max<int64_t>(divisor, 1);
    shift_ = std::bit_width(value - 1);
    const __uint128_t excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  friend __device__ int64_t operator/(int64_t dividend, const Divisor& divisor) {
    const auto bits = static_cast<uint64_t>(dividend);
    return static_cast<int64_t>((__umul64hi(bits, divisor.multiplier_) + bits) >> divisor.shift_);
  }

 private:
  uint64_t multiplier_ = 1;
  int shift_ = 0;
};

// Finds the elements of several views of one shape by their index in row-major order.
template <int kViews>
class Indexer {
 public:
  using Offsets = std::array<int64_t, kViews>;

  Indexer() = default;
  explicit Indexer(std::span<const Layout> views) {
    const std::vector<Layout> merged = MergeAxes(views);
    carries_ = merged[0].rank() - 1;
    for (int k = 0; k < Count(merged); ++k) {
      const auto& [dtype, shape, strides, offset] = merged[k];
      step_[k] = strides.back();
      for (int axis = carries_; axis > 0; --axis) {
        Carry& carry = by_axis_[carries_ - axis];
        carry.length = Divisor(shape[axis]);
        carry.jump[k] = strides[axis - 1] - shape[axis] * strides[axis];
      }
    }
  }

  // Returns the offsets, in elements from each view's first.
  __device__ Offsets operator()(int64_t index) const {
    Offsets offsets;
    for (int k = 0; k < kViews; ++k) offsets[k] = index * step_[k];
    PLAIT_ROLLED
    for (int axis = 0; axis < carries_; ++axis) {
      index = index / by_axis_[axis].length;
      for (int k = 0; k < kViews; ++k) offsets[k] += index * by_axis_[axis].jump[k];
    }
    return offsets;
  }

 private:
  // Each time that an axis reaches its length, the offsets jump to the start of its next run.
  struct Carry {
    Divisor length;
    Offsets jump{};
  };

  int carries_ = 0;
  Offsets step_{};
  std::array<Carry, kMaxRank - 1> by_axis_;  // The last axis is first.
};

}  // namespace plait::internal::cuda
