// Describes how a tensor's elements are laid out in a block of memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plait/runtime/base/dtype.h"
#include "plait/runtime/base/shape.h"

namespace plait::internal {

// Element (i, j, ...) is at `offset + i * strides[0] + j * strides[1] + ...`, counted in elements.
// Strides are never negative; a stride of zero repeats elements.
struct Layout {
  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  // Returns a row-major layout with no gaps.
  static Layout Dense(DType dtype, Shape shape);

  int rank() const { return Count(shape); }
  int64_t size() const { return ElementCount(shape); }
  int64_t bytes() const { return size() * SizeOf(dtype); }

  // Returns whether the axes from `first_axis` on are row-major with no gaps.
  bool IsDense(int first_axis = 0) const;

  Layout Slice(int axis, int64_t begin, int64_t length) const;
  Layout Slice(const Box& box) const;
  // Axis i of the result is `axes[i]` of this layout. An axis that is left out stays at index 0.
  Layout Permute(std::span<const int> axes) const;
  // Returns the view with the last two axes swapped.
  Layout Transposed() const;
  // Returns the view of the first `count` axes, with the others at index 0.
  Layout Leading(int count) const;
  Layout Broadcast(const Shape& target) const;
  // Undoes any broadcast along the first `count` axes.
  Layout WithoutRepeats(int count) const;
  // Returns the same elements in row-major order under another shape, if strides can express that.
  std::optional<Layout> Reshape(const Shape& target) const;

  auto operator<=>(const Layout&) const = default;
};

// Merges the axes of views of one shape as far as all their strides allow, leaving at least one.
std::vector<Layout> MergeAxes(std::span<const Layout> views);

}  // namespace plait::internal
