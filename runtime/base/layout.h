// Where a tensor's elements lie in a block of memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plait/runtime/base/dtype.h"
#include "plait/runtime/base/shape.h"

namespace plait::internal {

// Element (i, j, ...) lies at `offset + i * strides[0] + j * strides[1] + ...`, counted in
// elements. Strides are never negative; a zero one repeats elements.
struct Layout {
  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  // Row-major, with no gaps.
  static Layout Dense(DType dtype, Shape shape);

  int rank() const { return Count(shape); }
  int64_t size() const { return ElementCount(shape); }
  int64_t bytes() const { return size() * SizeOf(dtype); }

  // Whether the axes from `first_axis` on are row-major with no gaps.
  bool IsDense(int first_axis = 0) const;

  Layout Slice(int axis, int64_t begin, int64_t length) const;
  Layout Slice(const Box& box) const;
  // Axis i of the result is `axes[i]` of this one. An axis left out stays at index 0.
  Layout Permute(std::span<const int> axes) const;
  // With the last two axes swapped.
  Layout Transposed() const;
  // The first `count` axes, with the others at index 0.
  Layout Leading(int count) const;
  Layout Broadcast(const Shape& target) const;
  // The same elements in row-major order under another shape, if strides can express that.
  std::optional<Layout> Reshape(const Shape& target) const;

  auto operator<=>(const Layout&) const = default;
};

// Views of one shape, with as few axes as all their strides allow, and at least one.
std::vector<Layout> MergeAxes(std::span<const Layout> views);

}  // namespace plait::internal
