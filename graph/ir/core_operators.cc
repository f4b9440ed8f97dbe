#include "plait/graph/ir/core_operators.h"

#include <algorithm>
#include <array>

namespace plait::internal {
namespace {

// Adds tensors of one distribution. Each position adds its own pieces.
Pieces AddLocally(Lowering& node, std::span<const Pieces> terms) {
  Pieces total = terms[0];
  for (int position = 0; terms.size() > 1 && position < node.mesh.size(); ++position) {
    if (!total.distribution.Includes(position)) continue;
    std::vector<Operand> pieces;
    for (const Pieces& term : terms) pieces.push_back(term.at[position]);
    const MemoryOrder order(pieces);
    total.at[position] = order.New(node.plan, position, pieces[0].dtype(), pieces[0].shape());
    for (Operand& piece : pieces) piece = order.Sorted(piece);
    node.plan.Sum(pieces, order.Sorted(total.at[position]));
  }
  return total;
}

}  // namespace

OperatorInfo Grad::info() const {
  return {.name = "grad",
          .inputs = "of, wrt, seed?...",
          .summary =
              "For each wrt, the gradient of the sum of of[i] * seed[i]. One scalar needs no seed.",
          .outputs = wrt_count_};
}

absl::StatusOr<Types> Grad::Infer(const ShapeContext& in) const {
  const int first_seed = of_count_ + wrt_count_;
  const int seeds = in.size() - first_seed;
  if (of_count_ == 0 || wrt_count_ == 0) return BadInput("of and wrt each need at least one var");
  for (int i = 0; i < first_seed; ++i) {
    if (IsFloat(in[i].dtype)) continue;
    return BadInput(i < of_count_ ? "of " : "wrt ", in.NameOf(i), " is ", in[i].dtype,
                    ", but only floats have gradients");
  }
  if (seeds == 0 && (of_count_ > 1 || !in.MayEqual(ElementCount(in[0].shape), 1))) {
    return BadInput("a seed is needed unless of is one scalar, and ",
                    of_count_ > 1
                        ? "it has several vars"
                        : absl::StrCat(in.NameOf(0), " has shape ", ToString(in[0].shape)));
  }
  if (seeds != 0 && seeds != of_count_) {
    return BadInput("of has ", of_count_, " vars but seed has ", seeds);
  }
  for (int i = 0; i < seeds; ++i) {
    ABSL_RETURN_IF_ERROR(RequireSameType(in, i, first_seed + i));
    if (in.MayEqual(in[i].shape, in[first_seed + i].shape)) continue;
    return BadInput("seed ", in.NameOf(first_seed + i), " has shape ",
                    ToString(in[first_seed + i].shape), " but ", in.NameOf(i), " has ",
                    ToString(in[i].shape));
  }
  Types types;
  for (int i = of_count_; i < first_seed; ++i) types.push_back(in[i]);
  return types;
}

Attributes GradientSum::attributes() {
  static constexpr std::array<std::string_view, 3> kRoles = {"inner", "result", "ones"};
  return {{"role", Choice(&role_, kRoles)}};
}

absl::StatusOr<ShardingChoice> GradientSum::Place(const ShardingContext& node) const {
  Distribution sum = node.in[0].distribution;
  // The sum is partial only along the mesh axes on which all its terms are partial.
  const bool may_stay_partial = role_ == Role::kInner && !sum.device && node.in.size() > 1;
  sum.partial = may_stay_partial ? ~sum.sharded() : 0;
  for (int i = 1; i < node.in.size(); ++i) sum.partial &= node.in[i].distribution.partial;
  ShardingChoice placed = node.AsPlaced({sum});
  // Terms that were grouped by their distributions would be added in another order.
  if (node.reproducible) std::ranges::fill(placed.inputs, sum);
  return placed;
}

absl::StatusOr<Gradients> GradientSum::Gradient(const Backward& node) const {
  return Gradients(node.inputs.size(), node.grads[0]);
}

void GradientSum::Lower(Lowering& node) const {
  Pieces& result = *node.outputs[0];
  if (node.inputs.size() == 1) {
    for (Piece& piece : node.pieces()) {
      piece.SetOutput(node.plan.Filled(piece.position(), result.dtype, piece.output_box(0).shape,
                                       role_ == Role::kOnes ? 1 : 0));
    }
    return;
  }
  std::vector<std::vector<Pieces>> groups;
  for (const Pieces* term : std::span(node.inputs).subspan(1)) {
    const auto group = std::ranges::find_if(
        groups, [&](auto& g) { return g[0].distribution == term->distribution; });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(*term);
  }
  std::vector<Pieces> sums;
  sums.reserve(groups.size());
  for (const std::vector<Pieces>& group : groups) {
    sums.push_back(
        Redistribute(node.plan, node.mesh, AddLocally(node, group), result.distribution));
  }
  result = AddLocally(node, sums);
}

std::vector<int> CountReadsWithLosses(const Program& program) {
  std::vector<VarId> kept = program.Results();
  const std::vector<int> reads = program.CountReads(kept);
  for (const Node& node : program.nodes) {
    const GradientSum* sum = AsGradientSum(node);
    if (sum != nullptr && sum->role() == GradientSum::Role::kOnes && node.IsComputed(reads)) {
      kept.push_back(node.inputs[0]);
    }
  }
  return program.CountReads(kept);
}

void Reshard::Lower(Lowering& node) const {
  *node.outputs[0] =
      Redistribute(node.plan, node.mesh, *node.inputs[0], node.outputs[0]->distribution);
}

}  // namespace plait::internal
