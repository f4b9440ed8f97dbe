// Visits the elements of strided operands together.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "plait/runtime/base/layout.h"

namespace plait::internal::cpu {

// Walks operands of one shape in row-major order, with axes merged where every operand allows.
class Walk {
 public:
  // Holds each operand's offset, in bytes from its first element.
  using Offsets = std::array<int64_t, 4>;

  explicit Walk(std::span<const Layout> operands);
  Walk(std::initializer_list<Layout> operands) : Walk(std::span(operands)) {}

  int64_t size() const { return size_; }
  // Returns the bytes from one element of a run to the next.
  const Offsets& step() const { return axes_[0].step; }

  // Calls `visit(offsets, length)` for the elements from `begin` up to `end`, in evenly spaced
  // runs of at most `longest`.
  template <class Visit>
  void ForEachRun(int64_t begin, int64_t end, int64_t longest, const Visit& visit) const {
    std::array<int64_t, kMaxRank> index{};
    Offsets at{};
    const auto move = [&](size_t axis, int64_t by) {
      index[axis] += by;
      for (size_t k = 0; k < at.size(); ++k) at[k] += by * axes_[axis].step[k];
    };
    size_t outer = 0;
    for (int64_t rest = begin; rest > 0; rest /= axes_[outer++].size) {
      move(outer, rest % axes_[outer].size);
    }
    while (begin < end) {
      const int64_t length = std::min({axes_[0].size - index[0], end - begin, longest});
      visit(at, length);
      begin += length;
      move(0, length);
      for (size_t axis = 0; begin < end && index[axis] == axes_[axis].size; ++axis) {
        move(axis, -index[axis]);
        move(axis + 1, 1);
      }
    }
  }

  // Calls `visit(index, offsets)` for each element from `begin` up to `end`.
  template <class Visit>
  void ForEach(int64_t begin, int64_t end, const Visit& visit) const {
    int64_t index = begin;
    ForEachRun(begin, end, end, [&](Offsets at, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        visit(index++, at);
        for (size_t k = 0; k < at.size(); ++k) at[k] += step()[k];
      }
    });
  }

 private:
  struct Axis {
    int64_t size;
    Offsets step;
  };

  int64_t size_;
  std::vector<Axis> axes_;  // The innermost is first, and there is at least one.
};

// Returns the address that is `bytes` after `first`.
template <class T>
const T* At(const T* first, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(first) + bytes);
}

}  // namespace plait::internal::cpu
