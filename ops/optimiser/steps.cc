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
    return node.AsPlaced({{.partial = sharding.sharded(), .device = sharding.device}});
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const auto chunks_of = [](const Operand& x) {
      return CeilDiv(x.layout.size(), SquaresKernel::kChunk);
    };
    int64_t chunks = 0;
    for (int i = 0; i < piece.input_count(); ++i) chunks += chunks_of(piece.input(i));
    const Operand sums = piece.Temporary(DType::kF32, {chunks});
    std::vector<Operand> inputs;
    int64_t begin = 0;
    int64_t end = 0;
    for (int i = 0; i < piece.input_count(); ++i) {
      end += chunks_of(inputs.emplace_back(plan.Dense(piece.input(i))));
      if (Count(inputs) < SquaresKernel::kMaxInputs && i + 1 < piece.input_count()) continue;
      plan.Launch(SquaresKernel{}, std::exchange(inputs, {}), {sums.Slice(0, begin, end - begin)});
      begin = end;
    }
    EmitReduction(plan, {Fold::kSum}, sums, AxisSet().set(), piece.NewOutput());
  }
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
