#include "plait/graph/analysis/index_bounds.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace plait::internal {
namespace {

using MaybeBounds = std::optional<IndexBounds>;

MaybeBounds BoundsOfSource(const Program& program, const Node& node) {
  const Kind kind = node.op->info().kind;
  if (kind == Kind::kIota) return IndexBounds{0, program.vars[node.outputs[0]].shape[0] - 1};
  if (kind == Kind::kSize) {
    const int64_t size = AttributeOf<Dim>(*node.op, "dim").size;
    return IndexBounds{size, size};
  }
  if (kind != Kind::kLiteral) return std::nullopt;
  const auto values = AttributeOf<Tensor>(*node.op, "value").Values<int64_t>();
  if (!values.ok() || values->empty()) return std::nullopt;
  return IndexBounds{std::ranges::min(*values), std::ranges::max(*values)};
}

MaybeBounds BoundsOfPair(Kind kind, const MaybeBounds& a, const MaybeBounds& b) {
  if (!a || !b) return std::nullopt;
  if (kind == Kind::kAdd) {
    return IndexBounds{a->least + b->least, a->most + b->most, a->stride + b->stride};
  }
  if (kind == Kind::kSubtract && b->stride == 0) {
    return IndexBounds{a->least - b->most, a->most - b->least, a->stride};
  }
  if ((kind == Kind::kConcat || kind == Kind::kSelect) && a->stride == b->stride) {
    return IndexBounds{std::min(a->least, b->least), std::max(a->most, b->most), a->stride};
  }
  for (const auto& [x, factor] : {std::pair{*a, *b}, {*b, *a}}) {
    if (kind != Kind::kMultiply || factor.stride != 0 || factor.least != factor.most) continue;
    return IndexBounds{x.least * factor.most, x.most * factor.most, x.stride * factor.most};
  }
  return std::nullopt;
}

}  // namespace

MaybeBounds BoundsOf(const Program& program, const Node& node, std::span<const MaybeBounds> known) {
  if (program.vars[node.outputs[0]].dtype != DType::kI64) return std::nullopt;
  const Kind kind = node.op->info().kind;
  const auto operands = std::span(node.inputs).subspan(kind == Kind::kSelect ? 1 : 0);
  MaybeBounds bounds = operands.empty() ? BoundsOfSource(program, node) : known[operands[0]];
  // Each element of their results is one of their first input's.
  constexpr std::array kMoves = {Kind::kCast,   Kind::kReshape, Kind::kBroadcast, Kind::kSlice,
                                 Kind::kGather, Kind::kPick,    Kind::kTranspose};
  if (operands.size() > 1 && kind != Kind::kGather) {
    for (const VarId var : operands.subspan(1)) bounds = BoundsOfPair(kind, bounds, known[var]);
  } else if (!operands.empty() && kind != Kind::kConcat && std::ranges::count(kMoves, kind) == 0) {
    return std::nullopt;
  }
  if (!operands.empty() && ElementCount(program.vars[operands[0]].shape) == 0) return std::nullopt;
  // These limits keep sums and products from overflowing, and ids from counting from the end.
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const bool small =
      bounds && bounds->least >= 0 && std::max(bounds->most, bounds->stride) <= kLargest;
  return small ? bounds : std::nullopt;
}

}  // namespace plait::internal
