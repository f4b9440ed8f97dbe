#include "plait/ops/rewrite/decompositions.h"

#include <limits>
#include <numbers>

#include "plait/graph/ir/program.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait::internal {
namespace {

Var Wide(Var x) { return cast(x, DType::kF32); }
Var Constant64(Var beside, int64_t value) {
  return ScalarLike(cast(beside, DType::kI64), static_cast<double>(value));
}

// x less a constant for each run along the axis, so that no exponential overflows.
Var Shifted(Var x, int64_t axis) {
  if (ElementCount(TypeOf(x).shape) == 0) return x;
  const Var largest = stop_grad(max(x, {.axes = {axis}, .keepdims = true}));
  return x - maximum(largest, ScalarLike(x, std::numeric_limits<float>::lowest()));
}

Var LogSoftmax(Var x, int64_t axis) {
  const Var shifted = Shifted(x, axis);
  return shifted - log(sum(exp(shifted), {.axes = {axis}, .keepdims = true}));
}

Var AsColumn(Var x) {
  const Shape shape = TypeOf(x).shape;
  std::vector<Dim> dims(shape.begin(), shape.end());
  dims.emplace_back(1);
  return reshape(x, dims);
}

}  // namespace

Var DecomposeGelu(Var x, GeluOptions options) {
  const Var v = Wide(x);
  const auto number = [&](double value) { return ScalarLike(v, value); };
  const Var gate = options.approximate
                       ? sigmoid(v * (number(kGeluLinear) + number(kGeluCubic) * v * v))
                       : number(0.5) * (number(1) + erf(v / number(std::numbers::sqrt2)));
  return cast(v * gate, TypeOf(x).dtype);
}

Var DecomposeNorm(const std::vector<Var>& in, RmsNormOptions options) {
  const ReduceOptions rows{.axes = {-1}, .keepdims = true};
  const bool centered = in.size() == 3;
  Var x = Wide(in[0]);
  if (centered) x = x - mean(x, rows);
  const Var gamma = options.zero_centered ? Wide(in[1]) + ScalarLike(x, 1) : Wide(in[1]);
  const Var y = x * rsqrt(mean(x * x, rows) + ScalarLike(x, options.eps)) * gamma;
  return cast(centered ? y + Wide(in[2]) : y, TypeOf(in[0]).dtype);
}

Var DecomposeSoftmax(const std::vector<Var>& in, SoftmaxOptions options) {
  const auto [dtype, shape] = TypeOf(in[0]);
  Var hidden = in.size() == 2 ? cast(in[1], DType::kBool) : Var();
  if (options.causal != Causal::kNone) {
    const int64_t queries = shape.end()[-2];
    const int64_t shift = options.causal == Causal::kBottomRight ? shape.back() - queries : 0;
    const Var later = less(AsColumn(ArangeBeside(in[0], queries)) + Constant64(in[0], shift),
                           ArangeBeside(in[0], shape.back()));
    hidden = hidden ? maximum(hidden, later) : later;
  }
  const Var x = Wide(in[0]);
  const auto hiding = [&](Var value, double instead) {
    return hidden ? where(hidden, ScalarLike(x, instead), value) : value;
  };
  const Var logits =
      hiding(x * ScalarLike(x, options.scale), -std::numeric_limits<double>::infinity());
  const Var weights = exp(Shifted(logits, -1));
  // The largest weight is 1, so a smaller total is that of a row with nothing to see.
  const Var total = sum(weights, {.axes = {-1}, .keepdims = true});
  const Var half = ScalarLike(x, 0.5);
  const Var y = hiding(weights / maximum(total, half), 0);
  const Var nan = ScalarLike(x, std::numeric_limits<double>::quiet_NaN());
  return cast(options.empty_is_nan ? where(less(total, half), nan, y) : y, dtype);
}

Var DecomposeClipLoss(const std::vector<Var>& in, LossReduction reduction) {
  const Var logits = Wide(in[2]) * matmul(Wide(in[0]), Wide(in[1]), {.transpose_b = true});
  const Var pairs = ArangeBeside(logits, TypeOf(logits).shape[0]);
  const Var both = LogSoftmax(logits, 0) + LogSoftmax(logits, 1);
  const Var own = where(equal(AsColumn(pairs), pairs), both, ScalarLike(both, 0));
  const Var losses = sum(own, {.axes = {1}}) * ScalarLike(both, -0.5);
  return reduction == LossReduction::kMean ? mean(losses) : losses;
}

Var DecomposeCrossEntropy(const std::vector<Var>& in, LossReduction reduction) {
  const Var given = cast(in[1], DType::kI64);
  const int64_t count = TypeOf(in[0]).shape.back();
  const Var zero = Constant64(given, 0);
  const Var ignored = equal(given, Constant64(given, kIgnoredLabel));
  // The lookup refuses a label that is out of range, once a negative one is moved further out.
  const Var classes = ArangeBeside(given, count);
  const Var outside = where(less(given, zero), given - Constant64(given, count), given);
  const Var labels = gather(classes, where(ignored, zero, outside));

  const Var nothing = ScalarLike(Wide(in[0]), 0);
  const Var logits = where(AsColumn(ignored), nothing, Wide(in[0]));
  const Var picked = where(equal(AsColumn(labels), classes), LogSoftmax(logits, -1), nothing);
  const Var losses = where(ignored, nothing, -sum(picked, {.axes = {-1}}));
  if (reduction == LossReduction::kNone) return losses;
  return sum(losses) / maximum(sum(Wide(logical_not(ignored))), ScalarLike(losses, 1));
}

}  // namespace plait::internal
