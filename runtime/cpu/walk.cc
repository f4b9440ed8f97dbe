#include "plait/runtime/cpu/walk.h"

namespace plait::internal::cpu {

Walk::Walk(std::span<const Layout> operands) : size_(operands[0].size()) {
  for (int axis = operands[0].rank() - 1; axis >= 0; --axis) {
    Axis outer{operands[0].shape[axis], {}};
    if (outer.size == 1) continue;
    bool continues = !axes_.empty();
    for (size_t k = 0; k < operands.size(); ++k) {
      outer.step[k] = operands[k].strides[axis] * SizeOf(operands[k].dtype);
      continues = continues && outer.step[k] == axes_.back().size * axes_.back().step[k];
    }
    if (continues) {
      axes_.back().size *= outer.size;
    } else {
      axes_.push_back(outer);
    }
  }
  if (axes_.empty()) {
    axes_.push_back({1, {}});
    for (size_t k = 0; k < operands.size(); ++k) axes_[0].step[k] = SizeOf(operands[k].dtype);
  }
}

}  // namespace plait::internal::cpu
