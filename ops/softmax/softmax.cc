#include "plait/ops/softmax/softmax.h"

#include <cmath>
#include <limits>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/kernels.h"
#include "plait/ops/softmax/rules.h"
#include "plait/ops/source/source.h"
#include "plait/ops/statistics/statistics.h"

namespace plait {
namespace internal {
namespace {

// Subtracts the maximum along the axis, so that no exponential overflows.
Var SubtractMax(Var x, int64_t axis) {
  if (ElementCount(TypeOf(x).shape) == 0) return x;
  const Var largest = stop_grad(max(x, {.axes = {axis}, .keepdims = true}));
  return x - maximum(largest, ScalarLike(x, std::numeric_limits<float>::lowest()));
}

// The forward and backward operators share these rules. Every axis but the last may be split.
class RowWise : public Operator {
 public:
  Attributes attributes() override {
    return {{"scale", &options.scale},
            {"causal", Choice(&options.causal, kCausalNames)},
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
      parameters.diagonal = DiagonalOf(options.causal, whole[keys - 1], whole[keys]).value_or(0) +
                            piece.output_box(0).begin[keys - 1];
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
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  void LowerPiece(Piece& piece) const override { Launch<SoftmaxGradKernel>(piece); }
};

class Softmax final : public Cloneable<Softmax, RowWise> {
 public:
  OperatorInfo info() const override {
    return {"softmax", "x, mask?",
            "Normalises exp(scale * x) along the last axis. A nonzero mask hides."};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const SymbolicType& x = in[0];
    ABSL_RETURN_IF_ERROR(RequireFloat("x", x));
    if (x.rank() == 0) return BadInput("x is a scalar, but it needs a last axis");
    if (options.causal != Causal::kNone && x.rank() == 1) {
      return BadInput("causal needs axes of queries and keys, but x has shape ", ToString(x.shape));
    }
    ABSL_RETURN_IF_ERROR(CheckCausal(in, options.causal, x.shape));
    if (options.empty_is_nan && (in.size() == 2 || options.causal != Causal::kNone)) {
      return BadInput("empty_is_nan goes with neither a mask nor causal");
    }
    if (in.size() == 2) {
      if (in[1].dtype != DType::kBool && in[1].dtype != DType::kU8) {
        return BadInput("the mask is ", in[1].dtype, " but must be bool or u8");
      }
      ABSL_RETURN_IF_ERROR(CheckMaskShape(in, in[1].shape, "x's", x.shape));
    }
    return Types{x};
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Apply(With<SoftmaxGrad>(options), {node.outputs[0], node.grads[0]})};
  }

  Var Decompose(const std::vector<Var>& in) const override { return DecomposeSoftmax(in, options); }

  void LowerPiece(Piece& piece) const override { Launch<SoftmaxKernel>(piece); }
};

// Exported models add a bias in place of a mask. This computes softmax(scale * x + bias) in f32.
class BiasedSoftmax final : public Cloneable<BiasedSoftmax, RowWise> {
 public:
  BiasedSoftmax(SoftmaxOptions given, bool clears_nan) : clears_nan_(clears_nan) {
    options = given;
  }

  bool clears_nan() const { return clears_nan_; }

  OperatorInfo info() const override { return {"biased_softmax", "x, bias?"}; }
  Attributes attributes() override {
    return {{"scale", &options.scale},
            {"clears_nan", &clears_nan_},
            {"empty_is_nan", &options.empty_is_nan}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }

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

bool IsPlainSoftmax(const Match& y) {
  const auto* op = y.op<Softmax>();
  return op != nullptr && y.node().inputs.size() == 1 && op->options.causal == Causal::kNone;
}

// Matches a softmax of scaled or biased logits.
Var FuseLogits(const Match& y) {
  if (!IsPlainSoftmax(y) || y.op<Softmax>()->options.scale != 1) return {};
  Match logits = y[0];
  Var bias;
  if (Is(logits, Function::kAdd)) {
    const int side = SideOfScores(logits);
    if (logits[side].shape() != y.shape() || logits[1 - side].rank() == 0) return {};
    bias = logits[1 - side].var();
    logits = logits[side];
  }
  auto [scores, scale] = Unscale(logits);
  Var x = scores.var();
  // In f16, the scale of the queries and the keys may be what keeps their product finite.
  if (Is(scores, Kind::kMatMul) && y.dtype() != DType::kF16) {
    const ScaledFactors factors = UnscaleFactors(scores);
    scale *= factors.scale;
    if (factors.scale != 1) x = scores.With({factors.a, factors.b});
  }
  const SoftmaxOptions options{.scale = scale,
                               .empty_is_nan = y.op<Softmax>()->options.empty_is_nan};
  if (bias) return Apply(BiasedSoftmax(options, /*clears_nan=*/false), {x, bias});
  return x.id() == y[0].var().id() ? Var() : softmax(x, options);
}

// Matches where(isnan(probs), 0, probs), where `probs` is a softmax.
Var FuseNanGuard(const Match& y) {
  if (!Is(y, Function::kWhere)) return {};
  const Match probs = y[2];
  const bool guards = NumberOf(y[1], probs.rank()) == 0 && Is(y[0], Function::kNot) &&
                      Is(y[0][0], Function::kEqual) && y[0][0][0] == probs && y[0][0][1] == probs;
  if (!guards || (probs.op<BiasedSoftmax>() == nullptr && !IsPlainSoftmax(probs))) return {};
  const BiasedSoftmax fused({probs.op<RowWise>()->options.scale}, /*clears_nan=*/true);
  return AddNode(fused.Clone(), probs.inputs(), {})[0];
}

}  // namespace

std::optional<int64_t> DiagonalOf(Causal causal, int64_t queries, int64_t keys) {
  if (causal == Causal::kNone) return std::nullopt;
  return causal == Causal::kBottomRight ? keys - queries : 0;
}

absl::Status CheckCausal(const ShapeContext& in, Causal causal, const DimExprs& scores) {
  if (causal != Causal::kSquare || in.MayEqual(scores.end()[-2], scores.back())) {
    return absl::OkStatus();
  }
  return BadInput("causal: true needs as many queries as keys, not ", scores.end()[-2], " and ",
                  scores.back(), "; choose top_left or bottom_right");
}

absl::Status CheckMaskShape(const ShapeContext& in, const DimExprs& mask, std::string_view owner,
                            const DimExprs& scores) {
  const absl::StatusOr<DimExprs> both = in.Broadcast(scores, mask);
  if (both.ok() && in.MayEqual(*both, scores)) return absl::OkStatus();
  return BadInput("the mask's shape ", ToString(mask), " does not broadcast to ", owner, " ",
                  ToString(scores));
}

Var DecomposeSoftmax(const std::vector<Var>& in, const SoftmaxOptions& options) {
  const auto [dtype, shape] = TypeOf(in[0]);
  Var hidden = in.size() == 2 ? cast(in[1], DType::kBool) : Var();
  if (options.causal != Causal::kNone) {
    const int64_t queries = shape.end()[-2];
    const int64_t shift = DiagonalOf(options.causal, queries, shape.back()).value_or(0);
    const Var later = less(AsColumn(ArangeBeside(in[0], queries)) +
                               ScalarBeside(in[0], static_cast<double>(shift), DType::kI64),
                           ArangeBeside(in[0], shape.back()));
    hidden = hidden ? maximum(hidden, later) : later;
  }
  const Var x = cast(in[0], DType::kF32);
  const auto hiding = [&](Var value, double instead) {
    return hidden ? where(hidden, ScalarLike(x, instead), value) : value;
  };
  const Var logits =
      hiding(x * ScalarLike(x, options.scale), -std::numeric_limits<double>::infinity());
  const Var weights = exp(SubtractMax(logits, -1));
  // The largest weight is 1, so the total is smaller only if the whole row is hidden.
  const Var total = sum(weights, {.axes = {-1}, .keepdims = true});
  const Var half = ScalarLike(x, 0.5);
  const Var y = hiding(weights / maximum(total, half), 0);
  const Var nan = ScalarLike(x, std::numeric_limits<double>::quiet_NaN());
  return cast(options.empty_is_nan ? where(less(total, half), nan, y) : y, dtype);
}

std::optional<SoftmaxForm> FormOfSoftmax(const Match& y) {
  if (const auto* op = y.op<BiasedSoftmax>()) return SoftmaxForm{op->options, op->clears_nan()};
  if (const auto* op = y.op<Softmax>()) return SoftmaxForm{op->options};
  return std::nullopt;
}

int SideOfScores(const Match& y) {
  const auto likeness = [&](const Match& x) {
    return std::pair(x.shape() == y.shape(), Is(Unscale(x).x, Kind::kMatMul));
  };
  return likeness(y[1]) > likeness(y[0]) ? 1 : 0;
}

ScaledFactors UnscaleFactors(const Match& product) {
  constexpr double kSmallestScale = 0x1p-8;
  const Scaled a = Unscale(product[0]);
  const Scaled b = Unscale(product[1]);
  if (std::abs(a.scale * b.scale) < kSmallestScale) return {product[0].var(), product[1].var(), 1};
  return {a.x.var(), b.x.var(), a.scale * b.scale};
}

Var LogSoftmax(Var x, int64_t axis) {
  const Var shifted = SubtractMax(x, axis);
  return shifted - log(sum(exp(shifted), {.axes = {axis}, .keepdims = true}));
}

Tiling SoftmaxKernel::TilingFor(const Signature& signature) const {
  Tiling tiling = Tiling::Pointwise(signature);
  tiling.units.back() = 0;
  if (diagonal) tiling.units.end()[-2] = 0;
  tiling.work = 2;
  return tiling;
}

void RegisterSoftmax(Builtins& builtins) {
  builtins.operators.Add(Softmax());
  builtins.patterns.push_back(FuseLogits);
  builtins.patterns.push_back(FuseNanGuard);
}

}  // namespace internal

Var softmax(Arg x, SoftmaxOptions options) {
  return Apply(internal::With<internal::Softmax>(options), {x});
}

Var softmax(Arg x, Arg mask, SoftmaxOptions options) {
  return Apply(internal::With<internal::Softmax>(options), {x, mask});
}

}  // namespace plait
