#include "plait/runtime/plan/memory_order.h"

#include <algorithm>
#include <functional>

namespace plait::internal {
namespace {

// Returns the axes by falling stride. An axis of one element stays where it is. The list is empty
// if the view repeats elements.
std::vector<int> AxesByStride(const Layout& view) {
  std::vector<int> moving;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1) moving.push_back(axis);
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return {};
  }
  std::ranges::stable_sort(moving, std::greater(), [&](int axis) { return view.strides[axis]; });
  std::vector<int> axes(view.rank());
  for (int axis = 0, next = 0; axis < view.rank(); ++axis) {
    axes[axis] = view.shape[axis] > 1 ? moving[next++] : axis;
  }
  return axes;
}

bool HasAnotherAxisInnermost(const Operand& x) {
  const Layout& view = x.layout;
  int last = view.rank() - 1;
  while (last > 0 && view.shape[last] == 1) --last;
  return last > 0 && view.strides[last] > 1 && view.size() > 0;
}

}  // namespace

MemoryOrder::MemoryOrder(std::span<const Operand> operands) {
  if (std::ranges::none_of(operands, HasAnotherAxisInnermost)) return;
  std::vector<int> agreed;
  for (const Operand& operand : operands) {
    const std::vector<int> axes = AxesByStride(operand.layout);
    if (agreed.empty()) agreed = axes;
    if (!axes.empty() && axes != agreed) return;
  }
  axes_ = std::move(agreed);
}

Operand MemoryOrder::Sorted(const Operand& x) const {
  return axes_.empty() ? x : x.With(x.layout.Permute(axes_));
}

Operand MemoryOrder::New(PlanBuilder& plan, int comp_node, DType dtype, const Shape& shape) const {
  if (axes_.empty()) return plan.New(comp_node, dtype, shape);
  Shape sorted;
  std::vector<int> places(axes_.size());
  for (const int axis : axes_) {
    places[axis] = Count(sorted);
    sorted.push_back(shape[axis]);
  }
  const Operand buffer = plan.New(comp_node, dtype, std::move(sorted));
  return buffer.With(buffer.layout.Permute(places));
}

}  // namespace plait::internal
