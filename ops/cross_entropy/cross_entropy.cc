#include "plait/ops/cross_entropy/cross_entropy.h"

#include "plait/graph/ir/registry.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/cross_entropy/class_loss.h"
#include "plait/ops/cross_entropy/kernels.h"
#include "plait/ops/cross_entropy/linear.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/softmax.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

ClassPiece ClassesAt(const Piece& piece) {
  return {piece.input_box(0).begin.back(), piece.whole_input(0).back()};
}

Operand LogitsAt(const Piece& piece) {
  return piece.plan().Dense(piece.input(0), piece.input(1).layout.rank());
}

class CrossEntropyGrad final : public Cloneable<CrossEntropyGrad> {
 public:
  OperatorInfo info() const override {
    return {"cross_entropy_grad", "logits, labels, folds, weights"};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const int row_axes = node.in[1].rank();
    const Labels logits = Consecutive(row_axes + 1);
    return node.Follow(
        {{logits, Consecutive(row_axes), RowVectors(row_axes), Consecutive(node.in[3].rank())},
         {logits}});
  }

  void LowerPiece(Piece& piece) const override {
    piece.plan().Launch(CrossEntropyGradKernel{ClassesAt(piece)},
                        {LogitsAt(piece), LabelsAt(piece), piece.plan().Dense(piece.input(2)),
                         RowWeightsAt(piece, 3)},
                        {piece.NewOutput()});
  }
};

Var MeanOfCounted(Var losses, Var ignored) {
  return sum(losses) / maximum(sum(cast(logical_not(ignored), DType::kF32)), ScalarLike(losses, 1));
}

class CrossEntropy final : public Cloneable<CrossEntropy, ClassLoss> {
 public:
  OperatorInfo info() const override {
    return {.name = "cross_entropy",
            .inputs = "logits, labels",
            .summary = "-log softmax(logits)[label]. Rows labelled -100 are left out.",
            .saved_outputs = 2};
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
    return ResultTypes(labels.shape);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return PlaceRows(node, {Consecutive(node.in[0].rank()), Consecutive(node.in[1].rank())});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Apply(CrossEntropyGrad(), {node.inputs[0], node.inputs[1],
                                                node.outputs[kFolds], RowWeights(node)})};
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
    return options.reduction == LossReduction::kNone ? losses : MeanOfCounted(losses, ignored);
  }

 private:
  MeshAxes ClassAxes(const Lowering& node) const override {
    return node.inputs[0]->distribution.splits.back().over;
  }

  void FoldPiece(const Piece& piece, const Operand& folds) const override {
    piece.plan().Launch(CrossEntropyFoldKernel{ClassesAt(piece)},
                        {LogitsAt(piece), LabelsAt(piece)}, {folds});
  }
};

// The mean divides by the number of labels that count, which ties the rows together. If other nodes
// count them, the loss can run in micro-batches, and its sum is an ordinary one.
absl::StatusOr<Program> SeparateMeans(Program program) {
  if (program.micro_batch == 0 && !program.reproducible) return program;
  return Rewrite(std::move(program), [](const Match& y) {
    const auto* loss = y.op<CrossEntropy>();
    if (loss == nullptr || loss->options.reduction != LossReduction::kMean) return Var();
    const Var labels = cast(y[1].var(), DType::kI64);
    return MeanOfCounted(cross_entropy(y[0].var(), y[1].var(), {LossReduction::kNone}),
                         equal(labels, ScalarBeside(labels, kIgnoredLabel, DType::kI64)));
  });
}

}  // namespace

void RegisterCrossEntropy(Builtins& builtins) {
  builtins.expansions.push_back(SeparateMeans);
  builtins.operators.Add(CrossEntropy());
  builtins.patterns.push_back([](const Match& y) {
    const auto* loss = y.op<CrossEntropy>();
    return loss == nullptr ? Var() : FuseLinearCrossEntropy(y[0], y[1].var(), loss->options);
  });
}

}  // namespace internal

Var cross_entropy(Arg logits, Arg labels, CrossEntropyOptions options) {
  return Apply(internal::With<internal::CrossEntropy>(options), {logits, labels});
}

}  // namespace plait
