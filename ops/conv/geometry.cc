#include "plait/ops/conv/geometry.h"

#include <algorithm>

namespace plait::internal::sliding {
namespace {

// This bound keeps the arithmetic of a window within 64 bits.
constexpr int64_t kLargestStep = (int64_t{1} << 31) - 1;

absl::Status CheckSteps(std::string_view name, const std::vector<int64_t>& steps, int count) {
  if (!steps.empty() && Count(steps) != count) {
    return BadInput(name, " has ", steps.size(), " entries, but x has ", count, " spatial axes");
  }
  if (std::ranges::all_of(steps, [](int64_t n) { return n >= 1 && n <= kLargestStep; })) {
    return absl::OkStatus();
  }
  return BadInput(name, " is ", ToString(steps), ", but each must be from 1 to ", kLargestStep);
}

absl::Status CheckTaps(const ShapeContext& in, std::span<const DimExpr> taps) {
  if (std::ranges::all_of(taps, [&](const DimExpr& n) { return in.MayBeAtMost(1, n); })) {
    return absl::OkStatus();
  }
  return BadInput("the kernel is ", ToString(taps), ", but each size must be at least 1");
}

}  // namespace

absl::Status Geometry::Check(const SymbolicType& x) const {
  ABSL_RETURN_IF_ERROR(RequireFloat("x", x));
  const int count = x.rank() - 2;
  if (count < 1 || count > kSpatial) {
    return BadInput("x has shape ", ToString(x.shape),
                    ", but needs a batch, channels and one to three spatial axes");
  }
  ABSL_RETURN_IF_ERROR(CheckSteps("strides", strides, count));
  ABSL_RETURN_IF_ERROR(CheckSteps("dilations", dilations, count));
  if (!padding.empty() && Count(padding) != count && Count(padding) != 2 * count) {
    return BadInput("padding has ", padding.size(), " entries, but needs ", count, " or ",
                    2 * count);
  }
  for (const DimExpr& amount : ExprsOf(padding)) {
    ABSL_RETURN_IF_ERROR(amount.status());
    const int64_t number = amount.number().value_or(0);
    if (number < -kLargestStep || number > kLargestStep) {
      return BadInput("a padding of ", number, " is past the limit of ", kLargestStep);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<DimExprs> Geometry::Slide(const ShapeContext& in, DimExprs x,
                                         std::span<const DimExpr> taps, bool ceil_mode) const {
  ABSL_RETURN_IF_ERROR(CheckTaps(in, taps));
  for (int axis = 0; axis < Count(taps); ++axis) {
    DimExpr& size = x[2 + axis];
    const DimExpr extent = (taps[axis] - 1) * dilation(axis) + 1;
    const DimExpr padded = size + before(axis) + after(axis, Count(taps));
    const DimExpr room = padded + (ceil_mode ? stride(axis) - 1 : 0);
    if (!in.MayBeAtMost(extent, room)) {
      return BadInput("the window spans ", extent, " along axis ", 2 + axis, ", but x has only ",
                      padded, " there with its padding");
    }
    // In this form, a size is plainly not negative, and the formula of a deep network stays short.
    const DimExpr count = Larger(room - extent + stride(axis), 0) / stride(axis);
    size =
        ceil_mode ? Smaller(count, 1 + Larger(size + before(axis) - 1, 0) / stride(axis)) : count;
  }
  return x;
}

absl::StatusOr<DimExprs> Geometry::Cover(const ShapeContext& in, DimExprs y,
                                         std::span<const DimExpr> taps) const {
  ABSL_RETURN_IF_ERROR(CheckTaps(in, taps));
  for (int axis = 0; axis < Count(taps); ++axis) {
    DimExpr& size = y[2 + axis];
    if (!in.MayBeAtMost(1, size)) return BadInput("x is empty along axis ", 2 + axis);
    const DimExpr covered = (size - 1) * stride(axis) + (taps[axis] - 1) * dilation(axis) + 1;
    const DimExpr cropped = before(axis) + after(axis, Count(taps));
    if (!in.MayBeAtMost(cropped, covered)) {
      return BadInput("the padding removes ", cropped, " along axis ", 2 + axis,
                      ", but the windows span only ", covered);
    }
    size = covered - cropped;
  }
  return y;
}

Window Geometry::Between(const Shape& x, const Shape& taps, const Shape& y) const {
  const int count = Count(x) - 2;
  Window window;
  for (int axis = 0; axis < count; ++axis) {
    window.axes.end()[axis - count] = {.in = x[2 + axis],
                                       .out = y[2 + axis],
                                       .taps = taps.end()[axis - count],
                                       .stride = stride(axis),
                                       .dilation = dilation(axis),
                                       .offset = -before(axis).number().value_or(0)};
  }
  return window;
}

std::vector<Dim> ExactPadding(const Window& window, int count) {
  const auto axes = std::span(window.axes).last(count);
  std::vector<Dim> padding;
  for (const WindowAxis& a : axes) padding.emplace_back(-a.offset);
  for (const WindowAxis& a : axes) padding.emplace_back(a.At(a.out - 1, a.taps - 1) + 1 - a.in);
  return padding;
}

}  // namespace plait::internal::sliding
