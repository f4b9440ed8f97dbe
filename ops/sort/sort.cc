#include "plait/ops/sort/sort.h"

#include <bit>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/sort/kernels.h"

namespace plait {
namespace internal {
namespace {

class Argsort final : public Cloneable<Argsort> {
 public:
  OperatorInfo info() const override {
    return {"argsort", "x", "The indices that sort the last axis, or the first count of them."};
  }
  Attributes attributes() override {
    return {{"descending", &options.descending}, {"count", &options.count}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    if (in[0].rank() == 0) return BadInput(in.NameOf(0), " is a scalar, but it needs a last axis");
    DimExprs shape = in[0].shape;
    if (options.count) shape.back() = DimExpr::Of(*options.count);
    if (!in.MayBeAtMost(shape.back(), in[0].shape.back())) {
      return BadInput("count is ", shape.back(), ", but ", in.NameOf(0), " has shape ",
                      ToString(in[0].shape));
    }
    return Types{{DType::kI64, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    Labels axes = Consecutive(node.in[0].rank());
    axes.back() = kWhole;
    return node.Follow({{axes}, {axes}});
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& out) const override {
    constexpr int64_t kStepsPerComparison = 128;  // It is scalar, and its branch is a guess.
    return StepsFor(in[0], kStepsPerComparison * std::bit_width(static_cast<uint64_t>(out.back())));
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const Operand& x = piece.input(0);
    const Operand indices = piece.NewOutput();
    plan.Launch(ArgsortKernel{x.shape().back(), indices.shape().back(), options.descending},
                {plan.Dense(plan.As(IsFloat(x.dtype()) ? DType::kF32 : DType::kI64, x))},
                {indices});
  }

  ArgsortOptions options;
};

}  // namespace

void RegisterSort(Builtins& builtins) { builtins.operators.Add(Argsort()); }

}  // namespace internal

Var argsort(Arg x, ArgsortOptions options) {
  return Apply(internal::With<internal::Argsort>(std::move(options)), {x});
}

}  // namespace plait
