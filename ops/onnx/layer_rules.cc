// The layers of a network.
#include <algorithm>
#include <cmath>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/norm/norm.h"
#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal::onnx {
namespace {

Value MatrixProduct(const NodeContext& n, bool transpose_a = false, bool transpose_b = false) {
  // This also checks the operands.
  const Value plain = Multiplied(n[0], n[1], transpose_a, transpose_b);
  return transpose_a ? plain : PackedProduct(n, transpose_b).value_or(plain);
}

Value Gemm(NodeContext& n) {
  const double alpha = n.Float("alpha", 1);
  const double beta = n.Float("beta", 1);
  // A fraction of an integer is a float, until the result is truncated.
  const bool fractions = alpha != std::trunc(alpha) || beta != std::trunc(beta);
  const DType dtype = fractions && !IsFloat(n[0].dtype()) ? DType::kF32 : n[0].dtype();
  Value y = Scaled(CastTo(dtype, MatrixProduct(n, n.Flag("transA"), n.Flag("transB"))), alpha);
  if (n.has(2) && beta != 0) y = y + Scaled(CastTo(dtype, n[2]), beta);
  return CastTo(n[0].dtype(), y);
}

// Before opset 13, these work on all the axes from `axis` on.
Value AlongAxis(NodeContext& n, Value (*function)(const Value&)) {
  const Value& x = n[0];
  if (n.opset < 13) return Reshaped(function(Rows(x, x.Axis(n.Int("axis", 1)))), x.shape());
  const int64_t axis = n.Int("axis", -1);
  return Swapped(function(Swapped(x, axis, -1)), axis, -1);
}

Value Softmax(const Value& x) { return SoftmaxWith({.empty_is_nan = true}, x); }

Value LogSoftmax(const Value& x) {
  const Value shifted = x - Unary(stop_grad, Reduced(Reduction::kMax, x, {-1}, true));
  return shifted - Unary(log, Reduced(Reduction::kSum, Unary(exp, shifted), {-1}, true));
}

// Returns the normalised input, times the scale and plus the bias.
Value Normalised(const NodeContext& n, int axis, double eps, bool centered) {
  const DimExprs trailing(n[0].shape().begin() + axis, n[0].shape().end());
  const DType dtype = n[0].dtype() == n[1].dtype() ? n[0].dtype() : DType::kF32;
  const Value x = Rows(CastTo(dtype, n[0]), axis);
  const Value scale = CastTo(dtype, n[1]);
  const Value bias = n.has(2) ? n[2] : x.Scalar(0);
  const auto norm = [&](const Value& gamma, const Value& beta) {
    const auto row = [&](const Value& v) { return Reshaped(Expanded(v, trailing), {x.size(-1)}); };
    const Value y = Value::Computed({x, row(gamma), row(beta)}, [&](const auto& in) {
      return centered ? layer_norm(in[0], in[1], in[2], {eps}) : rms_norm(in[0], in[1], {eps});
    });
    return Reshaped(y, n[0].shape());
  };
  // Plait's norms take the same weights for every row.
  const auto is_row = [&](const Value& v) {
    return Product(v.shape(), 0, v.rank() - Count(trailing)) == 1;
  };
  if (is_row(scale) && is_row(bias)) return CastTo(n[1].dtype(), norm(scale, bias));
  const Value scaled = norm(x.Scalar(1), x.Scalar(0)) * scale;
  return CastTo(n[1].dtype(), n.has(2) ? scaled + bias : scaled);
}

Values Normalisation(NodeContext& n, bool centered) {
  const int axis = n[0].Axis(n.Int("axis", -1));
  const double eps = n.Float("epsilon", 1e-5F);
  const int64_t stash_type = n.Int("stash_type", 1);
  Values results = {Normalised(n, axis, eps, centered)};
  if (!centered || !(n.wants(1) || n.wants(2))) return results;

  const Value x = CastTo(DType::kF32, Rows(n[0], axis));
  const Value mean = Reduced(Reduction::kMean, x, {-1}, true);
  const Value variance = Reduced(Reduction::kMean, (x - mean) * (x - mean), {-1}, true);
  for (const Value& statistic : {mean, Unary(rsqrt, variance + variance.Scalar(eps))}) {
    results.push_back(
        CastTo(DTypeOfCode(stash_type), Unsqueezed(statistic, axis, n[0].rank() - axis - 1)));
  }
  return results;
}

// The inputs are x, the skip, gamma, beta if the norm is centered, and a bias of x.
Values SkipNormalisation(NodeContext& n, bool centered) {
  const int bias = centered ? 4 : 3;
  n.RefuseInputs(bias + 1, {});
  if (n.wants(1) || n.wants(2)) Refuse("the outputs mean and inv_std_var are not supported");
  const double eps = n.Float("epsilon", 1e-12F);
  const Value sum = Required("the input plus the skip",
                             n.has(bias) ? n[0] + n[1] + n[bias] : n[0] + n[1], n[0].shape());
  const Value beta = centered && n.has(3) ? n[3] : Expanded(sum.Scalar(0), {sum.size(-1)});
  const Value y = Value::Computed({sum, n[2], beta}, [&](const auto& in) {
    return centered ? layer_norm(in[0], in[1], in[2], {eps}) : rms_norm(in[0], in[1], {eps});
  });
  return {y, y, y, sum};
}

}  // namespace

Rules LayerRules() {
  return {
      {"Gemm", PLAIT_RULE(Gemm(n))},
      {"LayerNormalization", [](NodeContext& n) { return Normalisation(n, /*centered=*/true); }},
      {"LogSoftmax", PLAIT_RULE(AlongAxis(n, LogSoftmax))},
      {"MatMul", PLAIT_RULE(MatrixProduct(n))},
      {"RMSNormalization", [](NodeContext& n) { return Normalisation(n, /*centered=*/false); }},
      {"SimplifiedLayerNormalization",
       [](NodeContext& n) { return Normalisation(n, /*centered=*/false); }},
      {"Softmax", PLAIT_RULE(AlongAxis(n, Softmax))},
      {"com.microsoft.SkipLayerNormalization",
       [](NodeContext& n) { return SkipNormalisation(n, /*centered=*/true); }},
      {"com.microsoft.SkipSimplifiedLayerNormalization",
       [](NodeContext& n) { return SkipNormalisation(n, /*centered=*/false); }},
  };
}

}  // namespace plait::internal::onnx
