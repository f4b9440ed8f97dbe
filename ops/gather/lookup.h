// What the rules of gather and scatter share.
#pragma once

#include <vector>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"

namespace plait::internal {

// Replaces the entry of `items` at `axis` by all the entries of `of_ids`.
template <class T>
std::vector<T> Splice(std::vector<T> items, int axis, const std::vector<T>& of_ids) {
  items.insert(items.erase(items.begin() + axis), of_ids.begin(), of_ids.end());
  return items;
}

// Returns a piece of a table that covers `box`, or what ids select from it along `axis`, as a dense
// [outer, rows, inner]. The box has elements on its other axes.
inline Operand AsRows(PlanBuilder& plan, const Operand& x, const Box& box, int axis) {
  const int64_t outer = ElementCount(std::span(box.shape).first(axis));
  const int64_t inner = ElementCount(std::span(box.shape).subspan(axis + 1));
  return plan.Reshape(plan.Dense(x), {outer, x.layout.size() / outer / inner, inner});
}

inline Operand AsIdList(PlanBuilder& plan, const Operand& ids) {
  return plan.Reshape(plan.Dense(plan.As(DType::kI64, ids)), {ids.layout.size()});
}

void RegisterScatter(Builtins& builtins);

}  // namespace plait::internal
