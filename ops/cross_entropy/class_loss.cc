#include "plait/ops/cross_entropy/class_loss.h"

#include <utility>

#include "plait/ops/cross_entropy/kernels.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal {

Labels RowVectors(int row_axes) {
  Labels labels = Consecutive(row_axes);
  labels.push_back(kWhole);
  return labels;
}

Operand LabelsAt(const Piece& piece) {
  return piece.plan().Dense(piece.plan().As(DType::kI64, piece.input(1)));
}

Operand RowWeightsAt(const Piece& piece, int input) {
  return piece.plan().Dense(piece.input(input).Broadcast(piece.input(1).shape()));
}

Types ClassLoss::ResultTypes(const DimExprs& rows) const {
  DimExprs folds = rows;
  folds.emplace_back(RowFold::kValues);
  return {{DType::kF32, averages() ? DimExprs{} : rows}, {DType::kF32, folds}, {DType::kF32, {}}};
}

// Only the mean's sum over the rows stays partial. `Lower` completes the other sums.
absl::StatusOr<ShardingChoice> ClassLoss::PlaceRows(const ShardingContext& node,
                                                    std::vector<Labels> inputs) const {
  const int row_axes = node.in[1].rank();
  const Labels rows = Consecutive(row_axes);
  ABSL_ASSIGN_OR_RETURN(
      ShardingChoice placed,
      node.Follow({.inputs = std::move(inputs),
                   .outputs = {averages() ? Labels() : rows, RowVectors(row_axes), {}},
                   .exact = averages() ? Labels() : rows}));
  placed.outputs[kLoss].partial &= placed.inputs[1].sharded();
  placed.outputs[kFolds].partial = placed.outputs[kDivisor].partial = 0;
  return placed;
}

Var ClassLoss::RowWeights(const Backward& node) const {
  return averages() ? node.grads[kLoss] / stop_grad(node.outputs[kDivisor]) : node.grads[kLoss];
}

void ClassLoss::Lower(Lowering& node) const {
  PlanBuilder& plan = node.plan;
  const Pieces folds = GatherFolds(node);
  Pieces sums{DType::kF32, node.outputs[kLoss]->distribution, folds.at};
  Pieces counts = sums;
  for (Piece& piece : node.pieces()) {
    const int at = piece.position();
    const Shape rows = piece.input(1).shape();
    const Operand losses = averages() ? piece.Temporary(DType::kF32, rows) : piece.NewOutput(kLoss);
    const Operand counted = piece.Temporary(DType::kF32, rows);
    plan.Launch(CrossEntropyFinishKernel{}, {plan.Dense(folds.at[at]), LabelsAt(piece)},
                {losses, piece.NewOutput(kFolds), counted});
    if (!averages()) continue;
    EmitReduction(plan, {Fold::kSum}, losses, AxisSet().set(),
                  sums.at[at] = piece.Temporary(DType::kF32, {}));
    EmitReduction(plan, {Fold::kSum}, counted, AxisSet().set(),
                  counts.at[at] = piece.Temporary(DType::kF32, {}));
  }
  if (!averages()) return;

  counts = Redistribute(plan, node.mesh, counts, node.outputs[kDivisor]->distribution);
  for (Piece& piece : node.pieces()) {
    const int at = piece.position();
    const Operand divisor = piece.NewOutput(kDivisor);
    plan.Launch(ElementwiseKernel{Function::kMaximum},
                {counts.at[at], plan.Filled(at, DType::kF32, {}, 1)}, {divisor});
    plan.Launch(ElementwiseKernel{Function::kDiv}, {sums.at[at], divisor},
                {piece.NewOutput(kLoss)});
  }
}

// Computes the softmax statistics of each piece of a row, and all-gathers them over the classes.
Pieces ClassLoss::GatherFolds(Lowering& node) const {
  Pieces own{DType::kF32, node.outputs[kFolds]->distribution,
             std::vector<Operand>(node.mesh.size())};
  const MeshAxes over = ClassAxes(node);
  const int64_t values = RowFold::kValues * node.mesh.SizeOf(over);
  own.distribution.splits.back() = Split::Even(node.mesh, over, values);
  for (const Piece& piece : node.pieces()) {
    FoldPiece(piece, own.at[piece.position()] =
                         piece.Temporary(DType::kF32, piece.output_box(kFolds).shape));
  }
  Distribution all = own.distribution;
  all.splits.back() = Split::Whole(values);
  return Redistribute(node.plan, node.mesh, own, all);
}

}  // namespace plait::internal
