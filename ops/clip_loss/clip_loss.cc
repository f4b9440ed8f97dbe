#include "plait/ops/clip_loss/clip_loss.h"

#include <algorithm>
#include <limits>
#include <map>

#include <absl/functional/function_ref.h>

#include "plait/comm/collectives/collectives.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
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

enum Input : uint8_t { kImage, kText, kScale, kRowFolds, kColumnFolds, kWeights };

constexpr int kPair = 0;  // This is the label of the batch axis.

// A ring lists, in order, the positions among which the batch is split. Each keeps its image rows,
// while the chunks of text are passed around the ring.
using Ring = std::vector<Piece>;
// This holds one operand for each position of a ring.
using PerRank = std::vector<Operand>;

std::map<int, Ring> RingsOf(Lowering& node) {
  const MeshAxes batch = node.inputs[kImage]->distribution.splits[0].over;
  std::map<int, Ring> rings;
  for (const Piece& piece : node.pieces()) {
    rings[node.mesh.Peer(batch, piece.position(), 0)].push_back(piece);
  }
  return rings;
}

int64_t PairsAt(const Piece& piece) { return piece.input(kImage).shape()[0]; }

PerRank Each(Ring& ring, absl::FunctionRef<Operand(Piece&)> make) {
  PerRank operands;
  for (Piece& piece : ring) operands.push_back(make(piece));
  return operands;
}

// One position's work on one chunk.
struct RingStep {
  int rank;
  bool own;
  std::vector<Operand> chunk;
  Operand result;
};

// Passes every chunk to every position, and to its owner last. `chunks` lists the read-only parts
// of each chunk. They are sent on before this position uses them, so the copy overlaps the kernel.
// `start` makes a result for a chunk of the given number of rows. That result travels with the
// chunk, and is returned at the chunk's owner.
PerRank Circulate(Ring& ring, const std::vector<PerRank>& chunks,
                  absl::FunctionRef<Operand(Piece&, int64_t)> start,
                  absl::FunctionRef<void(const RingStep&)> visit) {
  PlanBuilder& plan = ring[0].plan();
  const int size = Count(ring);
  const auto advance = [&](std::vector<PerRank> parts, int step) {
    if (step >= size - 1) return chunks;  // An owner still has its chunk.
    for (PerRank& part : parts) part = RingShift(plan, part);
    return parts;
  };
  std::vector<PerRank> arriving = advance(chunks, 0);
  PerRank results;
  for (int rank = 0; rank < size; ++rank) {
    results.push_back(start(ring[rank], PairsAt(ring[(rank + 1) % size])));
  }

  // A visit is a kernel, and for each part and the result a copy, a wait and a record.
  const auto has_pairs = [](const Piece& piece) { return PairsAt(piece) > 0; };
  const int64_t visits = std::ranges::count_if(ring, has_pairs) * size;
  if (!plan.Admits(visits * (1 + 3 * (Count(chunks) + 1)))) return results;

  for (int step = 0; step < size; ++step) {
    // This step's kernels wait for the results, so the results must be sent before the next chunk.
    if (step > 0) results = RingShift(plan, results);
    const std::vector<PerRank> here = std::exchange(arriving, advance(arriving, step + 1));
    for (int rank = 0; rank < size; ++rank) {
      RingStep stop{rank, step == size - 1, {}, results[rank]};
      for (const PerRank& part : here) stop.chunk.push_back(part[rank]);
      visit(stop);
    }
  }
  return results;
}

Operand Filled(const Piece& piece, Shape shape, double value) {
  Operand operand = piece.Temporary(DType::kF32, std::move(shape));
  piece.plan().Fill(operand, value);
  return operand;
}

Operand ScaleAt(Piece& piece) { return piece.plan().As(DType::kF32, piece.input(kScale)); }

class ClipLossGrad final : public Cloneable<ClipLossGrad> {
 public:
  OperatorInfo info() const override {
    return {.name = "clip_loss_grad",
            .inputs = "image, text, scale, row_folds, column_folds, weights",
            .outputs = 3};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{in[kImage], in[kText], in[kScale]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Labels features = {kPair, kWhole};
    const Labels folds = {kWhole, kPair};
    return node.Follow(
        {{features, features, {}, folds, folds, Labels(node.in[kWeights].rank(), kPair)},
         {features, features, {}}});
  }

  void Lower(Lowering& node) const override {
    for (auto& [first, ring] : RingsOf(node)) LowerRing(node.plan, ring);
  }

 private:
  static void LowerRing(PlanBuilder& plan, Ring& ring) {
    const auto dense = [&](Input input) {
      return Each(ring, [&](Piece& p) { return plan.Dense(p.input(input)); });
    };
    const auto zeros = [](Input of, Piece& p, int64_t rows) {
      const int64_t width = of == kScale ? 1 : p.input(kImage).shape()[1];
      return Filled(p, {p.needed(of) ? rows : 0, width}, 0);
    };
    const PerRank scale = Each(ring, ScaleAt);
    const PerRank row_folds = dense(kRowFolds);
    const PerRank weights =
        Each(ring, [&](Piece& p) { return plan.Dense(p.input(kWeights).Broadcast({PairsAt(p)})); });
    const PerRank text = Each(ring, [](Piece& p) { return p.input(kText); });
    const PerRank dimage = Each(ring, [&](Piece& p) { return zeros(kImage, p, PairsAt(p)); });
    const PerRank dscale = Each(ring, [&](Piece& p) {
      return zeros(kScale, p,
                   plan.OnGpu(p.position()) ? ClipGradKernel::kGpuScaleTerms : PairsAt(p));
    });

    const PerRank dtext = Circulate(
        ring, {text, dense(kColumnFolds), weights},
        [&](Piece& p, int64_t rows) { return zeros(kText, p, rows); },
        [&](const RingStep& at) {
          const int r = at.rank;
          plan.Launch(ClipGradKernel{at.own},
                      {ring[r].input(kImage), at.chunk[0], scale[r], row_folds[r], weights[r],
                       at.chunk[1], at.chunk[2], dimage[r], at.result, dscale[r]},
                      {dimage[r], at.result, dscale[r]});
        });

    for (int r = 0; r < Count(ring); ++r) {
      ring[r].ConvertToOutput(dimage[r], kImage);
      ring[r].ConvertToOutput(dtext[r], kText);
      EmitReduction(plan, {Fold::kSum}, dscale[r], AxisSet().set(),
                    ring[r].NewOutputIfNeeded(kScale));
    }
  }
};

// The operator saves the log-sum-exp of each row and each column for its gradient.
class ClipLoss final : public Cloneable<ClipLoss> {
 public:
  explicit ClipLoss(ClipLossOptions options = {}) : options_(options) {}

  OperatorInfo info() const override {
    return {.name = "clip_loss",
            .inputs = "image, text, scale",
            .summary = "The symmetric cross-entropy of scale * image text^T against its diagonal.",
            .saved_outputs = 2};
  }
  Attributes attributes() override {
    return {{"reduction", Choice(&options_.reduction, kLossReductions)}};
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
    return Types{{DType::kF32, averages() ? DimExprs{} : DimExprs{image.shape[0]}}, folds, folds};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Labels features = {kPair, kWhole};
    const Labels folds = {kWhole, kPair};
    return node.Follow({.inputs = {features, features, {}},
                        .outputs = {averages() ? Labels{} : Labels{kPair}, folds, folds},
                        .coupled = {kPair}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var dy = node.grads[0];
    const auto pairs = static_cast<double>(TypeOf(node.inputs[kImage]).shape[0]);
    return ApplyAll(ClipLossGrad(),
                    {node.inputs[kImage], node.inputs[kText], node.inputs[kScale], node.outputs[1],
                     node.outputs[2], averages() ? dy / ScalarLike(dy, pairs) : dy});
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
    for (auto& [first, ring] : RingsOf(node)) LowerRing(node.plan, ring);
  }

 private:
  bool averages() const { return options_.reduction == LossReduction::kMean; }

  static Operand EmptyFold(Piece& piece, int64_t count) {
    Operand fold = piece.Temporary(DType::kF32, {2, count});
    piece.plan().Fill(fold.Slice(0, 0, 1), std::numeric_limits<float>::lowest());
    piece.plan().Fill(fold.Slice(0, 1, 1), 0);
    return fold;
  }

  void LowerRing(PlanBuilder& plan, Ring& ring) const {
    const PerRank scale = Each(ring, ScaleAt);
    const PerRank text = Each(ring, [](Piece& p) { return p.input(kText); });
    const PerRank rows = Each(ring, [](Piece& p) { return EmptyFold(p, PairsAt(p)); });
    const PerRank diagonal =
        Each(ring, [](Piece& p) { return p.Temporary(DType::kF32, {PairsAt(p)}); });

    const PerRank columns = Circulate(ring, {text}, EmptyFold, [&](const RingStep& at) {
      const int r = at.rank;
      plan.Launch(ClipFoldKernel{},
                  {ring[r].input(kImage), at.chunk[0], scale[r], rows[r], at.result},
                  {rows[r], at.result, at.own ? diagonal[r] : ring[r].Temporary(DType::kF32, {0})});
    });

    for (int r = 0; r < Count(ring); ++r) {
      Piece& piece = ring[r];
      const Operand losses =
          averages() ? piece.Temporary(DType::kF32, {PairsAt(piece)}) : piece.NewOutput(0);
      plan.Launch(ClipFinishKernel{}, {rows[r], columns[r], diagonal[r]}, {losses});
      piece.SetOutput(rows[r], 1);
      piece.SetOutput(columns[r], 2);
      if (!averages()) continue;
      const auto pairs = static_cast<double>(piece.whole_input(kImage)[0]);
      EmitReduction(plan, {Fold::kSum, pairs}, losses, AxisSet().set(), piece.NewOutput(0));
    }
  }

  ClipLossOptions options_;
};

}  // namespace

void RegisterClipLoss(Builtins& builtins) { builtins.operators.Add(ClipLoss()); }

}  // namespace internal

Var clip_loss(Arg image, Arg text, Arg scale, ClipLossOptions options) {
  return Apply(internal::ClipLoss(options), {image, text, scale});
}

}  // namespace plait
