#include "plait/ops/softmax/softmax.h"

#include <array>
#include <limits>

#include "plait/graph/ir/operator.h"
#include "plait/ops/builtin.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/rewrite/decompositions.h"
#include "plait/ops/rewrite/patterns.h"
#include "plait/ops/softmax/kernels.h"

namespace plait {
namespace internal {
namespace {

// What the two directions share: every axis but the last may be split.
class RowWise : public Operator {
 public:
  Attributes attributes() override {
    static constexpr std::array<std::string_view, 4> kCorners = {"false", "true", "top_left",
                                                                 "bottom_right"};
    return {{"scale", &options.scale},
            {"causal", Choice(&options.causal, kCorners)},
            {"empty_is_nan", &options.empty_is_nan}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    AxisRule rule{.outputs = {Consecutive(node.out[0].rank())}};
    rule.outputs[0].back() = kWhole;
    if (options.causal != Causal::kNone) rule.coupled = {node.out[0].rank() - 2};
    for (int i = 0; i < node.in.size(); ++i) {
      rule.inputs.push_back(BroadcastLabels(node.in[i].shape, node.out[0].shape, rule.outputs[0]));
    }
    return node.Follow(rule);
  }

  SoftmaxOptions options;

 protected:
  template <class Direction>
  void Launch(Piece& piece, bool clears_nan = false) const {
    PlanBuilder& plan = piece.plan();
    const Operand result = piece.NewOutput();
    const int keys = result.layout.rank() - 1;
    SoftmaxParameters parameters{.scale = static_cast<float>(options.scale),
                                 .clears_nan = clears_nan};
    if (options.empty_is_nan) parameters.empty_factor = std::numeric_limits<float>::quiet_NaN();
    if (options.causal != Causal::kNone) {
      const Shape whole = piece.whole_output(0);
      const int64_t shift =
          options.causal == Causal::kBottomRight ? whole[keys] - whole[keys - 1] : 0;
      parameters.diagonal = piece.output_box(0).begin[keys - 1] + shift;
    }
    std::vector<Operand> inputs;
    inputs.reserve(piece.input_count());
    for (int i = 0; i < piece.input_count(); ++i) {
      const bool widens = std::is_same_v<Direction, SoftmaxKernel> && i == 1 &&
                          IsHalf(piece.input(i).dtype()) && !plan.OnGpu(piece.position());
      const Operand x = widens ? plan.As(DType::kF32, piece.input(i)) : piece.input(i);
      inputs.push_back(plan.Dense(x.Broadcast(result.shape()), keys));
    }
    plan.Launch(Direction{parameters}, std::move(inputs), {result});
  }
};

class SoftmaxGrad final : public Cloneable<SoftmaxGrad, RowWise> {
 public:
  OperatorInfo info() const override { return {"softmax_grad", "y, dy"}; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override { return Types{in[0]}; }
  void LowerPiece(Piece& piece) const override { Launch<SoftmaxGradKernel>(piece); }
};

class Softmax final : public Cloneable<Softmax, RowWise> {
 public:
  OperatorInfo info() const override {
    return {"softmax", "x, mask?",
            "Normalises exp(scale * x) along the last axis. A nonzero mask hides."};
  }

  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    const TensorType& x = in[0];
    ABSL_RETURN_IF_ERROR(RequireFloat("x", x));
    if (x.rank() == 0) return BadInput("x is a scalar, but it needs a last axis");
    if (options.causal != Causal::kNone && x.rank() == 1) {
      return BadInput("causal needs axes of queries and keys, but x has shape ", ToString(x.shape));
    }
    if (options.causal == Causal::kSquare && x.shape[x.rank() - 2] != x.shape.back()) {
      return BadInput("causal: true needs as many queries as keys, not ", x.shape[x.rank() - 2],
                      " and ", x.shape.back(), "; choose top_left or bottom_right");
    }
    if (options.empty_is_nan && (in.size() == 2 || options.causal != Causal::kNone)) {
      return BadInput("empty_is_nan goes with neither a mask nor causal");
    }
    if (in.size() == 2) {
      if (in[1].dtype != DType::kBool && in[1].dtype != DType::kU8) {
        return BadInput("the mask is ", in[1].dtype, " but must be bool or u8");
      }
      if (const absl::StatusOr<Shape> both = BroadcastShapes(x.shape, in[1].shape);
          !both.ok() || *both != x.shape) {
        return BadInput("the mask's shape ", ToString(in[1].shape), " does not broadcast to x's ",
                        ToString(x.shape));
      }
    }
    return Types{x};
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Apply(With<SoftmaxGrad>(options), {node.outputs[0], node.grads[0]})};
  }

  Var FusePatterns(const Match& output) const override { return FuseSoftmax(output); }
  Var Decompose(const std::vector<Var>& in) const override { return DecomposeSoftmax(in, options); }

  void LowerPiece(Piece& piece) const override { Launch<SoftmaxKernel>(piece); }
};

class Biased final : public Cloneable<Biased, RowWise> {
 public:
  explicit Biased(BiasedSoftmaxOptions given) : clears_nan_(given.clears_nan) {
    options.scale = given.scale;
    options.empty_is_nan = given.empty_is_nan;
  }

  OperatorInfo info() const override { return {"biased_softmax", "x, bias?"}; }
  Attributes attributes() override {
    return {{"scale", &options.scale},
            {"clears_nan", &clears_nan_},
            {"empty_is_nan", &options.empty_is_nan}};
  }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override { return Types{in[0]}; }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const auto scaled = [&](double scale) {
      return Apply(With<SoftmaxGrad>({scale}), {node.outputs[0], node.grads[0]});
    };
    if (node.inputs.size() == 1) return Gradients{scaled(options.scale)};
    return Gradients{scaled(options.scale), Unbroadcast(scaled(1), TypeOf(node.inputs[1]).shape)};
  }

  void LowerPiece(Piece& piece) const override { Launch<SoftmaxKernel>(piece, clears_nan_); }

 private:
  bool clears_nan_;
};

}  // namespace

Var BiasedSoftmax(Var x, Var bias, BiasedSoftmaxOptions options) {
  return bias ? Apply(Biased(options), {x, bias}) : Apply(Biased(options), {x});
}

Tiling SoftmaxKernel::TilingFor(const Signature& signature) const {
  Tiling tiling = Tiling::Pointwise(signature);
  tiling.units.back() = 0;
  if (diagonal) tiling.units.end()[-2] = 0;
  tiling.work = 2;
  return tiling;
}

void RegisterSoftmax(Registry& registry) { registry.Add(Softmax()); }

}  // namespace internal

Var softmax(Arg x, SoftmaxOptions options) {
  return Apply(internal::With<internal::Softmax>(options), {x});
}

Var softmax(Arg x, Arg mask, SoftmaxOptions options) {
  return Apply(internal::With<internal::Softmax>(options), {x, mask});
}

}  // namespace plait
