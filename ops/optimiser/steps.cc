#include "plait/ops/optimiser/steps.h"

#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/schedule/update_check.h"
#include "plait/ops/reduce/emit.h"

namespace plait::internal {
namespace {

class BeginStepOp final : public Cloneable<BeginStepOp> {
 public:
  OperatorInfo info() const override { return {"begin_step", "steps, loss, norm"}; }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Distribution scalar;
    return ShardingChoice{{scalar, Distribution::Replicated(node.in[1].shape), scalar}, {scalar}};
  }

  void LowerPiece(Piece& piece) const override {
    piece.plan().Launch(BeginStepKernel{}, {piece.input(0), piece.input(1), piece.input(2)},
                        {piece.NewOutput()});
  }
};

class DescendOp final : public Cloneable<DescendOp> {
 public:
  // No param is updated twice, so the inputs alone tell these nodes apart.
  DescendOp(DescentKernel kernel, int outputs) : kernel_(std::move(kernel)), outputs_(outputs) {}

  OperatorInfo info() const override {
    return {.name = "descend",
            .inputs = "step, norm, weight, gradient, state?...",
            .outputs = outputs_};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    Types types(outputs_, {DType::kF32, in[2].shape});
    types[0] = in[2];
    return types;
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Distribution& sharding = node.in[3].distribution;
    ShardingChoice placed{std::vector(node.in.size(), sharding),
                          std::vector(node.out.size(), sharding)};
    placed.inputs[0] = placed.inputs[1] = Distribution{.device = sharding.device};
    return placed;
  }

  void LowerPiece(Piece& piece) const override {
    std::vector<Operand> inputs;
    std::vector<Operand> outputs;
    for (int i = 0; i < piece.input_count(); ++i) {
      inputs.push_back(piece.plan().Dense(piece.input(i)));
      if (i < outputs_) outputs.push_back(piece.NewOutput(i));
    }
    piece.plan().Launch(kernel_, std::move(inputs), std::move(outputs));
  }

 private:
  DescentKernel kernel_;
  int outputs_;
};

class SumOfSquaresOp final : public Cloneable<SumOfSquaresOp> {
 public:
  OperatorInfo info() const override { return {"sum_of_squares", "x..."}; }
  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override {
    return Types{{DType::kF32, {}}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Distribution& sharding = node.in[0].distribution;
    if (node.reproducible) return node.AsPlaced({Distribution()});
    return node.AsPlaced({{.partial = sharding.sharded(), .device = sharding.device}});
  }

  // A reproducible run gathers the inputs, one at a time.
  void Lower(Lowering& node) const override {
    PlanBuilder& plan = node.plan;
    std::vector<Piece> pieces = node.pieces();
    std::vector<Tally> tallies(pieces.size());
    for (int p = 0; Tally& tally : tallies) {
      const Piece& piece = pieces[p++];
      int64_t chunks = 0;
      for (int i = 0; i < piece.input_count(); ++i) {
        chunks += ChunksOf(node.reproducible() ? piece.whole_input(i) : piece.input(i).shape());
      }
      tally.sums = piece.Temporary(DType::kF32, {chunks});
    }
    for (const Pieces* const& input : node.inputs) {
      const bool gathers = node.reproducible() && !input->distribution.replicated();
      const Pieces x = gathers ? Redistribute(plan, node.mesh, *input,
                                              Distribution::Replicated(input->distribution.shape()))
                               : *input;
      for (int p = 0; Tally& tally : tallies) {
        tally.Add(plan, x.at[pieces[p++].position()], gathers || &input == &node.inputs.back());
      }
    }
    for (int p = 0; const Tally& tally : tallies) {
      EmitReduction(plan, {Fold::kSum}, tally.sums, AxisSet().set(), pieces[p++].NewOutput());
    }
  }

 private:
  static int64_t ChunksOf(const Shape& shape) {
    return CeilDiv(ElementCount(shape), SquaresKernel::kChunk);
  }

  // One launch takes many inputs.
  struct Tally {
    void Add(PlanBuilder& plan, const Operand& x, bool flush) {
      end += ChunksOf(waiting.emplace_back(plan.Dense(x)).shape());
      if (Count(waiting) < SquaresKernel::kMaxInputs && !flush) return;
      plan.Launch(SquaresKernel{}, std::exchange(waiting, {}), {sums.Slice(0, begin, end - begin)});
      begin = end;
    }

    Operand sums;
    std::vector<Operand> waiting;
    int64_t begin = 0;
    int64_t end = 0;
  };
};

}  // namespace

std::string StepFaultMessage(StepFault fault, std::string_view param) {
  if (fault == StepFault::kLoss) return absl::StrCat("the loss is not finite", kStepRefused);
  if (fault == StepFault::kNorm) {
    return absl::StrCat("the norm of the gradients is not finite", kStepRefused);
  }
  if (fault == StepFault::kGradient) {
    return absl::StrCat("the gradient of ", param, " is not finite", kStepRefused);
  }
  return absl::StrCat("the step of ", param, " overflows", kStepRefused);
}

Var BeginStep(Var steps, Var loss, Var norm) {
  return AddNode(std::make_shared<BeginStepOp>(), std::vector{steps, loss, norm}, {})[0];
}

std::vector<Var> Descend(const DescentKernel& kernel, const std::vector<Var>& inputs) {
  return AddNode(std::make_shared<DescendOp>(kernel, Count(inputs) - 3), inputs, {});
}

Var SumOfSquares(const std::vector<Var>& vars) {
  return AddNode(std::make_shared<SumOfSquaresOp>(), vars, {})[0];
}

}  // namespace plait::internal
