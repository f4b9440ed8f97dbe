// The layers of a network.
#include <algorithm>
#include <cmath>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/norm/norm.h"
#include "plait/ops/onnx/einsum.h"
#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/sort/sort.h"

namespace plait::internal::onnx {
namespace {

Value MatrixProduct(const NodeContext& n, bool transpose_a = false, bool transpose_b = false) {
  // This also checks the operands.
  const Value plain = Multiplied(n[0], n[1], transpose_a, transpose_b);
  return transpose_a ? plain : PackedProduct(n, transpose_b).value_or(plain);
}

Value Gemm(const NodeContext& n) {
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
Value AlongAxis(const NodeContext& n, Value (*function)(const Value&)) {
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

Value Hardmax(const Value& x) {
  const Value top = Value::Exact({x}, [](const auto& in) { return argsort(in[0], {true, 1}); });
  return CastTo(x.dtype(), Equal(top, Value::Arange(x.graph(), x.size(-1))));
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

Values Normalisation(const NodeContext& n, bool centered) {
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
Values SkipNormalisation(const NodeContext& n, bool centered) {
  const int bias = centered ? 4 : 3;
  const double eps = n.Float("epsilon", 1e-12F);
  const Value sum = Required("the input plus the skip",
                             n.has(bias) ? n[0] + n[1] + n[bias] : n[0] + n[1], n[0].shape());
  const Value beta = centered && n.has(3) ? n[3] : Expanded(sum.Scalar(0), {sum.size(-1)});
  const Value y = Value::Computed({sum, n[2], beta}, [&](const auto& in) {
    return centered ? layer_norm(in[0], in[1], in[2], {eps}) : rms_norm(in[0], in[1], {eps});
  });
  return {y, y, y, sum};
}

// The second output counts each sequence's tokens, which `Attention` takes for its mask.
Values EmbedLayerNormalization(const NodeContext& n) {
  const Value& ids = n[0];
  if (ids.rank() != 2) Refuse("input_ids needs two axes");
  if (n.has(1) != n.has(4)) Refuse("it needs both segment_ids and segment_embedding, or neither");
  const Value positions = n.has(8) ? n[8] : Value::Arange(n.graph, ids.size(1));
  Value sum = Gathered(n[2], ids) + Gathered(n[3], positions);
  if (n.has(1)) sum = sum + Gathered(n[4], n[1]);
  const double eps = n.Float("epsilon", 1e-12F);
  const Value y = Value::Computed(
      {sum, n[5], n[6]}, [&](const auto& in) { return layer_norm(in[0], in[1], in[2], {eps}); });
  const Value mask =
      n.has(7) ? Required("mask", n[7], ids.shape()) : Expanded(ids.Scalar(0), ids.shape());
  const Value counted = CastTo(DType::kI32, Equal(mask, mask.Scalar(1)));
  return {y, Reduced(Reduction::kSum, counted, {1}, false), sum};
}

}  // namespace

Rules LayerRules() {
  constexpr std::string_view kOfNorms = "axis epsilon stash_type";
  constexpr std::string_view kSkipOutputs = "output !mean !inv_std_var input_skip_bias_sum";
  const auto rms = [](const NodeContext& n) { return Normalisation(n, /*centered=*/false); };
  return {
      {"Einsum", PLAIT_RULE(Einsum(n.Word("equation", "?"), n.all())), "equation"},
      {"Gemm", PLAIT_RULE(Gemm(n)), "alpha beta transA transB"},
      {"Hardmax", PLAIT_RULE(AlongAxis(n, Hardmax)), "axis"},
      {"LayerNormalization",
       [](const NodeContext& n) { return Normalisation(n, /*centered=*/true); }, kOfNorms},
      {"LogSoftmax", PLAIT_RULE(AlongAxis(n, LogSoftmax)), "axis"},
      {"MatMul", PLAIT_RULE(MatrixProduct(n))},
      {"RMSNormalization", rms, kOfNorms},
      {"SimplifiedLayerNormalization", rms, kOfNorms, "X scale", "Y !inv_std_var"},
      {"Softmax", PLAIT_RULE(AlongAxis(n, Softmax)), "axis"},
      {"com.microsoft.EmbedLayerNormalization", EmbedLayerNormalization, "epsilon mask_index_type",
       "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta mask "
       "position_ids"},
      {"com.microsoft.SkipLayerNormalization",
       [](const NodeContext& n) { return SkipNormalisation(n, /*centered=*/true); }, "epsilon",
       "input skip gamma beta bias", kSkipOutputs},
      {"com.microsoft.SkipSimplifiedLayerNormalization",
       [](const NodeContext& n) { return SkipNormalisation(n, /*centered=*/false); }, "epsilon",
       "input skip gamma bias", kSkipOutputs},
  };
}

}  // namespace plait::internal::onnx
