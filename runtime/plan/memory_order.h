// Lets a result keep the order in which the axes of its inputs lie in memory.
#pragma once

#include <span>
#include <vector>

#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// A convolution gives a view of an image whose channels are last in memory. The nodes that follow
// work in that order and give such views too, so a whole chain of layers needs no transposing copy.
class MemoryOrder {
 public:
  MemoryOrder() = default;  // This is the row-major order.
  // The operands have one rank. Unless all that are not broadcast are transposed in the same way,
  // with another axis than the last one innermost, the order is row-major.
  explicit MemoryOrder(std::span<const Operand> operands);

  // Returns a view with its axes in this order.
  Operand Sorted(const Operand& x) const;
  // Returns a new buffer that is dense in this order, as a view of this shape.
  Operand New(PlanBuilder& plan, int comp_node, DType dtype, const Shape& shape) const;

 private:
  std::vector<int> axes_;  // The outermost is first. It is empty for the row-major order.
};

}  // namespace plait::internal
