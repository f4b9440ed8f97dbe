// The shape rules of sliding windows.
#pragma once

#include <span>
#include <vector>

#include "plait/graph/ir/shape_rule.h"
#include "plait/ops/conv/window.h"

namespace plait::internal::sliding {

// A view of the attributes that say how a window moves. They are as ConvOptions describes.
struct Geometry {
  // Checks that x is an image, and that each list suits it.
  absl::Status Check(const SymbolicType& x) const;

  // Returns `x` with the spatial sizes of the result.
  absl::StatusOr<DimExprs> Slide(const ShapeContext& in, DimExprs x, std::span<const DimExpr> taps,
                                 bool ceil_mode = false) const;
  // Returns `y` with the spatial sizes of the image that its windows cover exactly.
  absl::StatusOr<DimExprs> Cover(const ShapeContext& in, DimExprs y,
                                 std::span<const DimExpr> taps) const;

  // Returns the window that takes `x` to `y`. The last entries of `taps` are the kernel's sizes.
  Window Between(const Shape& x, const Shape& taps, const Shape& y) const;

  // These take the index of one of `count` spatial axes.
  int64_t stride(int axis) const { return strides.empty() ? 1 : strides[axis]; }
  int64_t dilation(int axis) const { return dilations.empty() ? 1 : dilations[axis]; }
  DimExpr before(int axis) const { return padding.empty() ? 0 : DimExpr::Of(padding[axis]); }
  DimExpr after(int axis, int count) const {
    return padding.empty() ? 0 : DimExpr::Of(padding.end()[axis - count]);
  }

  const std::vector<int64_t>& strides;
  const std::vector<Dim>& padding;
  const std::vector<int64_t>& dilations;
};

// Returns the padding with which the windows cover their input exactly, for `count` spatial axes.
std::vector<Dim> ExactPadding(const Window& window, int count);

}  // namespace plait::internal::sliding
