#include "plait/ops/onnx/projections.h"

#include <algorithm>

namespace plait::internal::onnx {
namespace {

bool IsSoleReader(const NodeContext& n, int input) {
  return n.has(input) && n.scope.readers[n.node.inputs[input]] == 1;
}

// An optional input is fed in the shape that the model declares, and a subgraph may run twice.
bool IsOwnWeight(const NodeContext& n, int input, int rank) {
  if (!IsSoleReader(n, input) || n.scope.depth > 0) return false;
  const std::string& name = n.node.inputs[input];
  return std::ranges::count(n.graph.optional_inputs(), name) == 0 &&
         !n.scope.makers.contains(name) && n[input].is_weight() && n[input].rank() == rank;
}

}  // namespace

std::optional<Values> SeparateProjections(const NodeContext& n, int64_t count) {
  if (count < 2 || !IsOwnWeight(n, 1, 2) || !IsOwnWeight(n, 2, 1)) return std::nullopt;
  const int64_t depth = n[1].size(0).dim().size;
  const int64_t width = n[1].size(1).dim().size / count;
  if (n[1].size(1) != count * width || n[2].size(0) != count * width) return std::nullopt;
  const Value matrices = n[1].Redeclared({depth, count, width});
  const Value rows = n[2].Redeclared({count, width});
  Values parts;
  for (int64_t i = 0; i < count; ++i) {
    const Value matrix = Reshaped(Sliced(matrices, 1, i, i + 1), {depth, width});
    parts.push_back(Multiplied(n[0], matrix) + Sliced(rows, 0, i, i + 1));
  }
  return parts;
}

Values AsProjections(const NodeContext& split, Values parts) {
  const std::optional<NodeContext> reshape = split.Maker(0, "Reshape");
  if (!reshape || !IsSoleReader(split, 0) || !IsSoleReader(*reshape, 0)) return parts;
  const std::optional<NodeContext> gemm = reshape->Maker(0, "Gemm");
  if (!gemm || split[0].rank() == 0 || gemm->Flag("transA") || gemm->Flag("transB") ||
      gemm->Float("alpha", 1) != 1 || gemm->Float("beta", 1) != 1) {
    return parts;
  }
  const DimExpr& width = split[0].size(-1);
  const auto is_share = [&](const Value& part) { return part.size(-1) * Count(parts) == width; };
  if ((*gemm)[1].size(-1) != width || !std::ranges::all_of(parts, is_share)) return parts;
  for (int i = 0; const Value& part : SeparateProjections(*gemm, Count(parts)).value_or(Values())) {
    parts[i] = Reshaped(part, parts[i].shape());
    ++i;
  }
  return parts;
}

}  // namespace plait::internal::onnx
