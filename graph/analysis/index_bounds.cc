#include "plait/graph/analysis/index_bounds.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace plait::internal {
namespace {

using MaybeBounds = std::optional<IndexBounds>;

MaybeBounds BoundsOfSource(const Program& program, const Node& node) {
  const std::string_view name = node.op->info().name;
  if (name == "arange") return IndexBounds{0, program.vars[node.outputs[0]].shape[0] - 1};
  if (name == "size") {
    const int64_t size = AttributeOf<Dim>(*node.op, "dim").size;
    return IndexBounds{size, size};
  }
  if (name != "constant") return std::nullopt;
  const auto values = AttributeOf<Tensor>(*node.op, "value").Values<int64_t>();
  if (!values.ok() || values->empty()) return std::nullopt;
  return IndexBounds{std::ranges::min(*values), std::ranges::max(*values)};
}

MaybeBounds BoundsOfPair(std::string_view name, const MaybeBounds& a, const MaybeBounds& b) {
  if (!a || !b) return std::nullopt;
  if (name == "add") {
    return IndexBounds{a->least + b->least, a->most + b->most, a->stride + b->stride};
  }
  if (name == "sub" && b->stride == 0) {
    return IndexBounds{a->least - b->most, a->most - b->least, a->stride};
  }
  if ((name == "concat" || name == "where") && a->stride == b->stride) {
    return IndexBounds{std::min(a->least, b->least), std::max(a->most, b->most), a->stride};
  }
  for (const auto& [x, factor] : {std::pair{*a, *b}, {*b, *a}}) {
    if (name != "mul" || factor.stride != 0 || factor.least != factor.most) continue;
    return IndexBounds{x.least * factor.most, x.most * factor.most, x.stride * factor.most};
  }
  return std::nullopt;
}

}  // namespace

MaybeBounds BoundsOf(const Program& program, const Node& node, std::span<const MaybeBounds> known) {
  if (program.vars[node.outputs[0]].dtype != DType::kI64) return std::nullopt;
  const std::string_view name = node.op->info().name;
  const auto operands = std::span(node.inputs).subspan(name == "where" ? 1 : 0);
  MaybeBounds bounds = operands.empty() ? BoundsOfSource(program, node) : known[operands[0]];
  // Each element of their results is one of their first input's.
  constexpr std::array kMoves = {"cast",    "expand", "gather",   "max",
                                 "reshape", "slice",  "transpose"};
  if (operands.size() > 1 && name != "gather") {
    for (const VarId var : operands.subspan(1)) bounds = BoundsOfPair(name, bounds, known[var]);
  } else if (!operands.empty() && name != "concat" && std::ranges::count(kMoves, name) == 0) {
    return std::nullopt;
  }
  if (!operands.empty() && ElementCount(program.vars[operands[0]].shape) == 0) return std::nullopt;
  // So no sum or product of them overflows, and none counts from the end.
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const bool small =
      bounds && bounds->least >= 0 && std::max(bounds->most, bounds->stride) <= kLargest;
  return small ? bounds : std::nullopt;
}

}  // namespace plait::internal
