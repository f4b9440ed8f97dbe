// The layers of a network.
#include <algorithm>
#include <cmath>
#include <limits>

#include "plait/ops/attention/attention.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/norm/norm.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/softmax.h"

namespace plait::internal::onnx {
namespace {

Value Scaled(const Value& x, double scale) { return scale == 1 ? x : x * x.Scalar(scale); }

// Merges the axes from `axis` on into one.
Value Rows(const Value& x, int axis) {
  DimExprs shape(x.shape().begin(), x.shape().begin() + axis);
  shape.push_back(Product(x.shape(), axis, x.rank()));
  return Reshaped(x, shape);
}

Value Gemm(NodeContext& n) {
  const double alpha = n.Float("alpha", 1);
  const double beta = n.Float("beta", 1);
  // A fraction of an integer is a float, until the result is truncated.
  const bool fractions = alpha != std::trunc(alpha) || beta != std::trunc(beta);
  const DType dtype = fractions && !IsFloat(n[0].dtype()) ? DType::kF32 : n[0].dtype();
  Value y =
      Scaled(CastTo(dtype, Multiplied(n[0], n[1], n.Flag("transA"), n.Flag("transB"))), alpha);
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

Value SoftmaxWith(SoftmaxOptions options, const Value& x) {
  return Value::Computed({x}, [&](const auto& in) { return softmax(in[0], options); });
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

// A convolution whose windows tile the image is one product.
Value PatchEmbedding(NodeContext& n) {
  const Value& weights = n[1];
  const int spatial = weights.rank() - 2;
  const auto all_are = [&](const char* name, int64_t value) {
    return std::ranges::all_of(n.Find<Shape>(name).value_or(Shape()),
                               [&](int64_t v) { return v == value; });
  };
  const Shape strides = n.Find<Shape>("strides").value_or(Shape(std::max(spatial, 0), 1));
  n.Ignore("kernel_shape");
  n.Word("auto_pad", {"NOTSET", "VALID"});
  if (spatial < 1 || n[0].rank() != weights.rank() || n.Int("group", 1) != 1 ||
      !all_are("pads", 0) || !all_are("dilations", 1) ||
      DimExprs(strides.begin(), strides.end()) !=
          DimExprs(weights.shape().begin() + 2, weights.shape().end())) {
    Refuse(
        "only a patch embedding is supported: one group, no padding, and strides that equal the "
        "kernel");
  }
  Value x = n[0];
  DimExprs cut = {x.size(0), x.size(1)};
  Shape order = {0};
  Shape channels_first = {0, spatial + 1};
  for (int i = 0; i < spatial; ++i) {
    const DimExpr patches = x.size(2 + i) / strides[i];
    x = Sliced(x, 2 + i, 0, patches * strides[i]);
    cut.insert(cut.end(), {patches, strides[i]});
    order.push_back(2 + 2 * i);
    channels_first.push_back(1 + i);
  }
  for (int axis = 1; axis < Count(cut); axis += 2) order.push_back(axis);
  const Value y = Multiplied(Rows(Transposed(Reshaped(x, cut), order), spatial + 1),
                             Rows(weights, 1), false, true);
  return Transposed(n.has(2) ? y + n[2] : y, channels_first);
}

// Returns [batch, seq, heads * size] as [batch, heads, seq, size], unless it is that already.
Value InHeads(const Value& x, int64_t heads) {
  if (x.rank() == 4) return x;
  return Swapped(Reshaped(x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
}

Value AsGiven(const Value& heads, const Value& given) {
  return given.rank() == 4 ? heads : Rows(Swapped(heads, 1, 2), 2);
}

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

// Returns Attention's mask as a bias, or as bools that are true where they hide.
Value MaskOf(const Value& given, DType dtype, const DimExpr& keys) {
  const bool hides = given.dtype() == DType::kBool;
  Value mask = hides ? Not(given) : CastTo(dtype, given);
  // A mask that is too short hides the keys past its end. A single column is broadcast.
  DimExprs rest = mask.shape();
  if (rest.empty() || rest.back() == 1 || rest.back() == keys) return mask;
  rest.back() = IsLess(1, rest.back()) * Larger(keys - rest.back(), 0);
  return Joined({mask, Expanded(mask.Scalar(hides ? 1 : kHiddenScore), rest)}, -1);
}

// `in` is q, k, v and maybe a mask. The operator has no cap on its scores, so this spells it out.
Value CappedAttention(const Values& in, double scale, double cap, Causal causal) {
  const auto for_each_head = [&](const Value& x) {
    const Value groups = Expanded(Unsqueezed(x, 2), {in[0].size(1) / x.size(1), 1, 1});
    return Reshaped(groups, {x.size(0), in[0].size(1), x.size(2), x.size(3)});
  };
  const Value dots = Multiplied(in[0], for_each_head(in[1]), false, true);
  Value scores = Scaled(Unary(tanh, Scaled(dots, scale / cap)), cap);
  if (in.size() == 4) {
    scores =
        IsFloat(in[3].dtype()) ? scores + in[3] : Where(in[3], scores.Scalar(kHiddenScore), scores);
  }
  return Multiplied(SoftmaxWith({.causal = causal}, scores), for_each_head(in[2]));
}

// A query that sees no key gives zeros, as in PyTorch and in the errata of the specification.
Values Attention(NodeContext& n) {
  if (n.has(6) || n.wants(3)) Refuse("nonpad_kv_seqlen and qk_matmul_output are not supported");
  n.Ignore("qk_matmul_output_mode");
  n.Ignore("softmax_precision");
  const Value q = InHeads(n[0], n.Int("q_num_heads", 0));
  Value k = InHeads(n[1], n.Int("kv_num_heads", 0));
  Value v = InHeads(n[2], n.Int("kv_num_heads", 0));
  const DimExpr past = n.has(4) ? n[4].size(2) : 0;
  if (n.has(4)) k = Joined({n[4], k}, 2);
  if (n.has(5)) v = Joined({n[5], v}, 2);
  const DType dtype = v.dtype() == q.dtype() ? q.dtype() : DType::kF32;
  Values in = {CastTo(dtype, q), CastTo(dtype, k), CastTo(dtype, v)};
  if (n.has(3)) in.push_back(MaskOf(n[3], dtype, k.size(2)));

  // Query i sees the keys up to past + i, which is a mask unless it is one of the causal forms.
  AttentionOptions options{n.Find<double>("scale")};
  const bool causal = n.Flag("is_causal");
  if (causal && (past == 0 || past + q.size(2) == k.size(2))) {
    options.causal = past == 0 ? Causal::kTopLeft : Causal::kBottomRight;
  } else if (causal) {
    const Value last = Unsqueezed(Value::Arange(n.graph, q.size(2)) + Integer(n.graph, past), 1);
    const Value later = Less(last, Value::Arange(n.graph, k.size(2)));
    if (!n.has(3)) in.push_back(later);
    in[3] = Where(later, in[3].Scalar(IsFloat(in[3].dtype()) ? kHiddenScore : 1), in[3]);
  }

  const auto attend = [&] {
    const double cap = n.Float("softcap", 0);
    if (cap == 0) {
      return Value::Built(in, [&](const auto& x) {
        return x.size() == 4 ? attention(x[0], x[1], x[2], x[3], options)
                             : attention(x[0], x[1], x[2], options);
      });
    }
    const std::optional<int64_t> width = q.size(3).number();
    if (!options.scale && !width) {
      Refuse("with a softcap but no scale, the size of a head must be a number");
    }
    const double scale =
        options.scale.value_or(1 / std::sqrt(static_cast<double>(width.value_or(1))));
    return CappedAttention(in, scale, cap, options.causal);
  };
  return {AsGiven(CastTo(q.dtype(), attend()), n[0]), k, v};
}

Value Rotated(NodeContext& n) {
  const Value x = InHeads(n[0], n.Int("num_heads", 0));
  const int64_t given = n.Int("rotary_embedding_dim", 0);
  const DimExpr width = given == 0 ? x.size(3) : given;
  const DimExpr half = width / 2;
  const auto table = [&](int input) {
    return Unsqueezed(Sliced(n.has(3) ? Gathered(n[input], n[3]) : n[input], -1, 0, half), 1);
  };
  // The two halves of a pair get an axis of their own.
  const bool interleaved = n.Flag("interleaved");
  const int axis = interleaved ? 4 : 3;
  DimExprs paired = {x.size(0), x.size(1), x.size(2), half};
  paired.insert(paired.begin() + axis, 2);
  const Value pairs = Reshaped(Sliced(x, 3, 0, width), paired);
  const Value a = Sliced(pairs, axis, 0, 1);
  const Value b = Sliced(pairs, axis, 1, 2);
  const Value cosine = Unsqueezed(table(1), axis);
  const Value sine = Unsqueezed(table(2), axis);
  const Value turned = Rows(Joined({a * cosine - b * sine, a * sine + b * cosine}, axis), 3);
  return AsGiven(width == x.size(3) ? turned : Joined({turned, Sliced(x, 3, width, x.size(3))}, 3),
                 n[0]);
}

}  // namespace

Rules LayerRules() {
  return {
      {"Attention", Attention},
      {"Conv", PLAIT_RULE(PatchEmbedding(n))},
      {"Gemm", PLAIT_RULE(Gemm(n))},
      {"LayerNormalization", [](NodeContext& n) { return Normalisation(n, /*centered=*/true); }},
      {"LogSoftmax", PLAIT_RULE(AlongAxis(n, LogSoftmax))},
      {"MatMul", PLAIT_RULE(Multiplied(n[0], n[1]))},
      {"RMSNormalization", [](NodeContext& n) { return Normalisation(n, /*centered=*/false); }},
      {"RotaryEmbedding", PLAIT_RULE(Rotated(n))},
      {"Softmax", PLAIT_RULE(AlongAxis(n, Softmax))},
  };
}

}  // namespace plait::internal::onnx
