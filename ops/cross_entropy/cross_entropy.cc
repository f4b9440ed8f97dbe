#include "plait/ops/cross_entropy/cross_entropy.h"

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/cross_entropy/kernels.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/softmax.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// The forward and backward operators share this. Their first two inputs are the logits and the
// labels.
class ClassLoss : public Operator {
 protected:
  struct Roles {
    explicit Roles(int rank) : rows(Consecutive(rank - 1)), logits(Consecutive(rank)), folds(rows) {
      folds.push_back(kWhole);
    }

    Labels rows, logits, folds;
  };

  static ClassPiece ClassesAt(const Piece& piece) {
    return {piece.input_box(0).begin.back(), piece.whole_input(0).back()};
  }
  static Operand LogitsAt(const Piece& piece) {
    return piece.plan().Dense(piece.input(0), piece.input(1).layout.rank());
  }
  static Operand LabelsAt(const Piece& piece) {
    return piece.plan().Dense(piece.plan().As(DType::kI64, piece.input(1)));
  }
};

class CrossEntropyGrad final : public Cloneable<CrossEntropyGrad, ClassLoss> {
 public:
  OperatorInfo info() const override {
    return {"cross_entropy_grad", "logits, labels, folds, weights"};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Roles l(node.in[0].rank());
    return node.Follow({{l.logits, l.rows, l.folds, Consecutive(node.in[3].rank())}, {l.logits}});
  }

  void LowerPiece(Piece& piece) const override {
    const Operand weights = piece.plan().Dense(piece.input(3).Broadcast(piece.input(1).shape()));
    piece.plan().Launch(
        CrossEntropyGradKernel{ClassesAt(piece)},
        {LogitsAt(piece), LabelsAt(piece), piece.plan().Dense(piece.input(2)), weights},
        {piece.NewOutput()});
  }
};

class CrossEntropy final : public Cloneable<CrossEntropy, ClassLoss> {
 public:
  OperatorInfo info() const override {
    return {.name = "cross_entropy",
            .inputs = "logits, labels",
            .summary = "-log softmax(logits)[label]. Rows labelled -100 are left out.",
            .saved_outputs = 2};
  }
  Attributes attributes() override {
    return {{"reduction", Choice(&options.reduction, kLossReductions)}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const SymbolicType& logits = in[0];
    const SymbolicType& labels = in[1];
    ABSL_RETURN_IF_ERROR(RequireFloat("logits", logits));
    ABSL_RETURN_IF_ERROR(RequireIntegers("labels", labels));
    if (logits.rank() == 0 ||
        !in.MayEqual(labels.shape, std::span(logits.shape).first(logits.rank() - 1))) {
      return BadInput("logits of shape ", ToString(logits.shape),
                      " need a label for each row along their last axis, not labels of shape ",
                      ToString(labels.shape));
    }
    DimExprs folds = logits.shape;
    folds.back() = RowFold::kValues;
    return Types{{DType::kF32, averages() ? DimExprs{} : labels.shape},
                 {DType::kF32, folds},
                 {DType::kF32, {}}};
  }

  // Only the mean's sum over the rows stays partial. `Lower` completes the other sums.
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Roles l(node.in[0].rank());
    ABSL_ASSIGN_OR_RETURN(
        ShardingChoice placed,
        node.Follow({{l.logits, l.rows}, {averages() ? Labels{} : l.rows, l.folds, {}}}));
    placed.outputs[kLoss].partial &= ~placed.inputs[0].splits.back().over;
    placed.outputs[kFolds].partial = placed.outputs[kDivisor].partial = 0;
    return placed;
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var weights =
        averages() ? node.grads[kLoss] / stop_grad(node.outputs[kDivisor]) : node.grads[kLoss];
    return Gradients{
        Apply(CrossEntropyGrad(), {node.inputs[0], node.inputs[1], node.outputs[kFolds], weights})};
  }

  Var Decompose(const std::vector<Var>& in) const override {
    const Var given = cast(in[1], DType::kI64);
    const int64_t count = TypeOf(in[0]).shape.back();
    const Var zero = ScalarBeside(given, 0, DType::kI64);
    const Var ignored = equal(given, ScalarBeside(given, kIgnoredLabel, DType::kI64));
    // `gather` refuses a label that is out of range. It would count a negative label from the end,
    // so such a label is first moved out of range.
    const Var classes = ArangeBeside(given, count);
    const Var outside =
        where(less(given, zero),
              given - ScalarBeside(given, static_cast<double>(count), DType::kI64), given);
    const Var labels = gather(classes, where(ignored, zero, outside));

    const Var nothing = ScalarLike(cast(in[0], DType::kF32), 0);
    const Var logits = where(AsColumn(ignored), nothing, cast(in[0], DType::kF32));
    const Var picked = where(equal(AsColumn(labels), classes), LogSoftmax(logits, -1), nothing);
    const Var losses = where(ignored, nothing, -sum(picked, {.axes = {-1}}));
    if (!averages()) return losses;
    return sum(losses) /
           maximum(sum(cast(logical_not(ignored), DType::kF32)), ScalarLike(losses, 1));
  }

  void Lower(Lowering& node) const override {
    PlanBuilder& plan = node.plan;
    const Pieces folds = FoldPieces(node);
    Pieces sums{DType::kF32, node.outputs[kLoss]->distribution, folds.at};
    Pieces counts = sums;
    for (Piece& piece : node.pieces()) {
      const int at = piece.position();
      const Shape rows = piece.input(1).shape();
      const Operand losses =
          averages() ? piece.Temporary(DType::kF32, rows) : piece.NewOutput(kLoss);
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

  CrossEntropyOptions options;

 private:
  enum Output : uint8_t { kLoss, kFolds, kDivisor };

  bool averages() const { return options.reduction == LossReduction::kMean; }

  // Computes the softmax statistics of each piece of a row, and all-gathers them over the classes.
  static Pieces FoldPieces(Lowering& node) {
    Pieces own{DType::kF32, node.inputs[0]->distribution, std::vector<Operand>(node.mesh.size())};
    Split& classes = own.distribution.splits.back();
    classes = Split::Even(node.mesh, classes.over, RowFold::kValues * classes.pieces());
    for (const Piece& piece : node.pieces()) {
      const Operand folds = own.at[piece.position()] =
          piece.Temporary(DType::kF32, piece.output_box(kFolds).shape);
      node.plan.Launch(CrossEntropyFoldKernel{ClassesAt(piece)}, {LogitsAt(piece), LabelsAt(piece)},
                       {folds});
    }
    Distribution all = own.distribution;
    all.splits.back() = Split::Whole(classes.length());
    return Redistribute(node.plan, node.mesh, own, all);
  }
};

}  // namespace

void RegisterCrossEntropy(Builtins& builtins) { builtins.operators.Add(CrossEntropy()); }

}  // namespace internal

Var cross_entropy(Arg logits, Arg labels, CrossEntropyOptions options) {
  return Apply(internal::With<internal::CrossEntropy>(options), {logits, labels});
}

}  // namespace plait
