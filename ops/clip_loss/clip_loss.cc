#include "plait/ops/clip_loss/clip_loss.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/graph/ir/ring.h"
#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/softmax.h"
#include "plait/ops/source/source.h"
#include "plait/ops/statistics/statistics.h"

namespace plait {
namespace internal {
namespace {

enum Input : uint8_t { kImage, kText, kScale, kRowFolds, kColumnFolds, kWeights, kKeptDots };

constexpr int kPair = 0;  // This is the label of the batch axis.

// Each position of a ring keeps its image rows, while the chunks of text are passed around.
std::vector<Ring> RingsOf(Lowering& node) {
  return Ring::Along(node, node.inputs[kImage]->distribution.splits[0].over);
}

int64_t PairsAt(const Piece& piece) { return piece.input(kImage).shape()[0]; }

Operand Filled(const Piece& piece, Shape shape, double value) {
  Operand operand = piece.Temporary(DType::kF32, std::move(shape));
  piece.plan().Fill(operand, value);
  return operand;
}

Operand ScaleAt(Piece& piece) { return piece.plan().As(DType::kF32, piece.input(kScale)); }

// Returns how many columns of image text^T are saved: all of them or none. Saving them spares the
// gradient one of its three products. With few features, that product is about as quick as a trip
// to memory.
DimExpr KeptColumns(const DimExprs& features) {
  constexpr int64_t kMostPairs = 8192;  // Their logits take 256 MiB.
  constexpr int64_t kFewestFeatures = 64;
  return features[0] * IsLess(features[0], kMostPairs + 1) *
         IsLess(kFewestFeatures - 1, features[1]);
}

// Tensor cores recompute a logit in less time than a GPU takes to store it and load it again.
bool CanKeepDots(const Lowering& node) {
  return node.spend_memory &&
         std::ranges::none_of(std::views::iota(0, node.mesh.size()),
                              [&](int position) { return node.plan.OnGpu(position); });
}

// Returns the columns of `dots` that belong to the text of `owner`, if it has any columns.
Operand BlockOf(const Operand& dots, const Piece& owner) {
  if (dots.layout.size() == 0) return dots;
  return dots.Slice(1, owner.input_box(kText).begin[0], PairsAt(owner));
}

// A logit takes a dot product, and an exponential for its row and for its column.
double StepsForLogits(const Shape& image) {
  return StepsFor({image[0]}, image[0]) * static_cast<double>(image[1] + 2 * kStepsPerExponential);
}

class ClipLossGrad final : public Cloneable<ClipLossGrad> {
 public:
  OperatorInfo info() const override {
    return {.name = "clip_loss_grad",
            .inputs = "image, text, scale, row_folds, column_folds, weights, dots?",
            .outputs = 3};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{in[kImage], in[kText], in[kScale]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Labels features = {kPair, kWhole};
    const Labels folds = {kWhole, kPair};
    AxisRule rule{{features, features, {}, folds, folds, Labels(node.in[kWeights].rank(), kPair)},
                  {features, features, {}}};
    if (node.in.size() > kKeptDots) rule.inputs.push_back(features);
    return node.Follow(rule);
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& /*out*/) const override {
    return 3 * StepsForLogits(in[kImage]);
  }

  void Lower(Lowering& node) const override {
    const bool kept = Count(node.inputs) > kKeptDots && CanKeepDots(node);
    for (Ring& ring : RingsOf(node)) LowerRing(node.plan, ring, kept);
  }

 private:
  static void LowerRing(PlanBuilder& plan, Ring& ring, bool kept) {
    const auto dense = [&](Input input) {
      return ring.Each([&](Piece& p) { return plan.Dense(p.input(input)); });
    };
    const auto zeros = [](Input of, Piece& p, int64_t rows) {
      const int64_t width = of == kScale ? 1 : p.input(kImage).shape()[1];
      return Filled(p, {p.needed(of) ? rows : 0, width}, 0);
    };
    const PerRank scale = ring.Each(ScaleAt);
    const PerRank row_folds = dense(kRowFolds);
    const PerRank weights =
        ring.Each([&](Piece& p) { return plan.Dense(p.input(kWeights).Broadcast({PairsAt(p)})); });
    const PerRank text = ring.Each([](Piece& p) { return p.input(kText); });
    const PerRank dots =
        kept ? dense(kKeptDots) : ring.Each([](Piece& p) { return p.Temporary(DType::kF32, {0}); });
    const PerRank dimage = ring.Each([&](Piece& p) { return zeros(kImage, p, PairsAt(p)); });
    const PerRank dscale = ring.Each([&](Piece& p) {
      return zeros(kScale, p,
                   plan.OnGpu(p.position()) ? ClipGradKernel::kGpuScaleTerms : PairsAt(p));
    });

    const PerRank dtext = ring.Circulate(
        {text, dense(kColumnFolds), weights},
        [&](Piece& p, int owner) { return std::vector{zeros(kText, p, PairsAt(ring[owner]))}; },
        [&](const Ring::Visit& at) {
          const int r = at.rank;
          plan.Launch(
              ClipGradKernel{at.owner == r},
              {ring[r].input(kImage), at.chunk[0], scale[r], row_folds[r], weights[r], at.chunk[1],
               at.chunk[2], BlockOf(dots[r], ring[at.owner]), dimage[r], at.results[0], dscale[r]},
              {dimage[r], at.results[0], dscale[r]});
        })[0];

    for (int r = 0; r < ring.size(); ++r) {
      ring[r].ConvertToOutput(dimage[r], kImage);
      ring[r].ConvertToOutput(dtext[r], kText);
      EmitReduction(plan, {Fold::kSum}, dscale[r], AxisSet().set(),
                    ring[r].NewOutputIfNeeded(kScale));
    }
  }
};

// The operator saves the log-sum-exp of each row and each column for its gradient, and may
// save the dot products too.
class ClipLoss final : public Cloneable<ClipLoss> {
 public:
  explicit ClipLoss(ClipLossOptions options = {}) : options_(options) {}

  OperatorInfo info() const override {
    return {.name = "clip_loss",
            .inputs = "image, text, scale",
            .summary = "The symmetric cross-entropy of scale * image text^T against its diagonal.",
            .saved_outputs = 3};
  }
  Attributes attributes() override {
    return {{"reduction", Choice(&options_.reduction, kLossReductions)}};
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& /*out*/) const override {
    return StepsForLogits(in[kImage]);
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const SymbolicType& image = in[kImage];
    const SymbolicType& scale = in[kScale];
    ABSL_RETURN_IF_ERROR(RequireFloat("image", image));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, kImage, kText));
    if (image.rank() != 2 || !in.MayEqual(image.shape, in[kText].shape)) {
      return BadInput("image and text must have one shape [N, D], not ", ToString(image.shape),
                      " and ", ToString(in[kText].shape));
    }
    if (scale.rank() != 0) return BadInput("scale must have shape [], not ", ToString(scale.shape));
    if (scale.dtype != image.dtype && scale.dtype != DType::kF32) {
      return BadInput("scale is ", scale.dtype, " but must be f32 or, like image, ", image.dtype);
    }
    const SymbolicType folds{DType::kF32, {2, image.shape[0]}};
    const SymbolicType dots{DType::kF32, {image.shape[0], KeptColumns(image.shape)}};
    return Types{
        {DType::kF32, averages() ? DimExprs{} : DimExprs{image.shape[0]}}, folds, folds, dots};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    // Each position of a ring meets the chunks in another order.
    if (node.reproducible) return Operator::Place(node);
    const Labels features = {kPair, kWhole};
    const Labels folds = {kWhole, kPair};
    return node.Follow({.inputs = {features, features, {}},
                        .outputs = {averages() ? Labels{} : Labels{kPair}, folds, folds, features},
                        .coupled = {kPair}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var dy = node.grads[0];
    const auto pairs = static_cast<double>(TypeOf(node.inputs[kImage]).shape[0]);
    return ApplyAll(ClipLossGrad(),
                    {node.inputs[kImage], node.inputs[kText], node.inputs[kScale],
                     node.outputs[kRows], node.outputs[kColumns],
                     averages() ? dy / ScalarLike(dy, pairs) : dy, node.outputs[kDots]});
  }

  Var Decompose(const std::vector<Var>& in) const override {
    const Var logits =
        cast(in[kScale], DType::kF32) *
        matmul(cast(in[kImage], DType::kF32), cast(in[kText], DType::kF32), {.transpose_b = true});
    const Var pairs = ArangeBeside(logits, TypeOf(logits).shape[0]);
    const Var both = LogSoftmax(logits, 0) + LogSoftmax(logits, 1);
    const Var own = where(equal(AsColumn(pairs), pairs), both, ScalarLike(both, 0));
    const Var losses = sum(own, {.axes = {1}}) * ScalarLike(both, -0.5);
    return averages() ? mean(losses) : losses;
  }

  void Lower(Lowering& node) const override {
    for (Ring& ring : RingsOf(node)) LowerRing(node.plan, ring, CanKeepDots(node));
  }

 private:
  enum Output : uint8_t { kLoss, kRows, kColumns, kDots };

  bool averages() const { return options_.reduction == LossReduction::kMean; }

  static Operand EmptyFold(Piece& piece, int64_t count) {
    Operand fold = piece.Temporary(DType::kF32, {2, count});
    piece.plan().Fill(fold.Slice(0, 0, 1), std::numeric_limits<float>::lowest());
    piece.plan().Fill(fold.Slice(0, 1, 1), 0);
    return fold;
  }

  // If the dot products are not kept, the output that stands for them takes no memory.
  static Operand DotsAt(Piece& piece, bool keeps) {
    if (keeps) return piece.NewOutputIfNeeded(kDots);
    piece.SetOutput(
        piece.plan().Filled(piece.position(), DType::kF32, piece.output_box(kDots).shape, 0),
        kDots);
    return piece.Temporary(DType::kF32, {0});
  }

  void LowerRing(PlanBuilder& plan, Ring& ring, bool keeps) const {
    const PerRank dots = ring.Each([&](Piece& p) { return DotsAt(p, keeps); });
    const PerRank scale = ring.Each(ScaleAt);
    const PerRank text = ring.Each([](Piece& p) { return p.input(kText); });
    const PerRank rows = ring.Each([](Piece& p) { return EmptyFold(p, PairsAt(p)); });
    const PerRank diagonal =
        ring.Each([](Piece& p) { return p.Temporary(DType::kF32, {PairsAt(p)}); });

    const auto start = [&](Piece& p, int owner) {
      return std::vector{EmptyFold(p, PairsAt(ring[owner]))};
    };
    const PerRank columns = ring.Circulate({text}, start, [&](const Ring::Visit& at) {
      const int r = at.rank;
      plan.Launch(ClipFoldKernel{},
                  {ring[r].input(kImage), at.chunk[0], scale[r], rows[r], at.results[0]},
                  {rows[r], at.results[0],
                   at.owner == r ? diagonal[r] : ring[r].Temporary(DType::kF32, {0}),
                   BlockOf(dots[r], ring[at.owner])});
    })[0];

    for (int r = 0; r < ring.size(); ++r) {
      Piece& piece = ring[r];
      const Operand losses =
          averages() ? piece.Temporary(DType::kF32, {PairsAt(piece)}) : piece.NewOutput(kLoss);
      plan.Launch(ClipFinishKernel{}, {rows[r], columns[r], diagonal[r]}, {losses});
      piece.SetOutput(rows[r], kRows);
      piece.SetOutput(columns[r], kColumns);
      if (!averages()) continue;
      const auto pairs = static_cast<double>(piece.whole_input(kImage)[0]);
      EmitReduction(plan, {Fold::kSum, pairs}, losses, AxisSet().set(), piece.NewOutput(kLoss));
    }
  }

  ClipLossOptions options_;
};

}  // namespace

std::vector<Var> ClipLossForward(Arg image, Arg text, Arg scale) {
  std::vector<Var> outputs = ApplyAll(ClipLoss(), {image, text, scale});
  outputs.pop_back();  // The backward pass computes the dot products again.
  return outputs;
}

std::vector<Var> ClipLossBackward(Arg image, Arg text, Arg scale, Arg row_folds, Arg column_folds,
                                  Arg weight) {
  return ApplyAll(ClipLossGrad(), {image, text, scale, row_folds, column_folds, weight});
}

void RegisterClipLoss(Builtins& builtins) { builtins.operators.Add(ClipLoss()); }

}  // namespace internal

Var clip_loss(Arg image, Arg text, Arg scale, ClipLossOptions options) {
  return Apply(internal::ClipLoss(options), {image, text, scale});
}

}  // namespace plait
