#include "plait/ops/rewrite/patterns.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/norm/norm.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/softmax/softmax.h"
#include "plait/ops/source/source.h"

namespace plait::internal {
namespace {

std::optional<double> NumberOf(const Match& x) {
  if (!x.is("constant") || x.rank() > 0) return std::nullopt;
  absl::StatusOr<Tensor> value = LiteralAs(x.dtype(), x.attribute<Tensor>("value"));
  if (value.ok()) value = Cast(*value, DType::kF32);
  if (!value.ok()) return std::nullopt;
  return value->Values<float>()->front();
}

// Exporters round their constants in several ways, and a half type rounds them again.
bool Near(double value, double wanted, DType dtype) {
  const double tolerance = dtype == DType::kBF16 ? 0x1p-8 : dtype == DType::kF16 ? 0x1p-11 : 0;
  return std::abs(value - wanted) <= (tolerance + 1e-6) * std::abs(wanted);
}

// The first result of `attempt(a, b)` that is true, with the inputs of `y` in either order.
template <class Attempt>
auto EitherWay(const Match& y, std::string_view op, const Attempt& attempt) {
  using Result = decltype(attempt(y, y));
  if (!y.is(op)) return Result();
  const Result first = attempt(y[0], y[1]);
  return first ? first : attempt(y[1], y[0]);
}

struct Scaled {
  Match x;
  double scale = 1;
};

// Takes off the constant factors.
Scaled Unscale(const Match& y) {
  Scaled result{y};
  for (int turn = 0; turn < 3 && (result.x.is("mul") || result.x.is("div")); ++turn) {
    const Match x = result.x;
    const int side = x.is("mul") && NumberOf(x[0]) ? 0 : 1;
    const double number = NumberOf(x[side]).value_or(0);
    if (number == 0 || !std::isfinite(number)) break;
    result = {x[1 - side], x.is("mul") ? result.scale * number : result.scale / number};
  }
  return result;
}

// Norms.

bool IsRowMean(const Match& y) {
  if (!y.is("mean") || y.rank() == 0 || y.rank() != y[0].rank() || y.dtype() != y[0].dtype()) {
    return false;
  }
  const auto& axes = y.attribute<std::optional<std::vector<int64_t>>>("axes");
  return axes && axes->size() == 1 && (axes->front() == -1 || axes->front() == y.rank() - 1);
}

Var Row(const Match& x, double value) {
  return expand(ScalarLike(x.var(), value), {x.shape().back()});
}

bool IsRow(const Match& x, double value) { return x.is("expand") && NumberOf(x[0]) == value; }

// x / sqrt(`spread`), if that is a norm without its weights.
Var BareNorm(const Match& x, const Match& spread) {
  return EitherWay(spread, "add", [&](const Match& mean, const Match& addend) {
    const double eps = NumberOf(addend).value_or(-1);
    if (!(eps >= 0) || !IsRowMean(mean) || !mean[0].is("mul") || mean[0][0] != x ||
        mean[0][1] != x) {
      return Var();
    }
    if (x.is("sub") && IsRowMean(x[1]) && x[1][0] == x[0]) {
      return layer_norm(x[0].var(), Row(x, 1), Row(x, 0), {eps});
    }
    return rms_norm(x.var(), Row(x, 1), {eps});
  });
}

// A norm takes in its gamma, and then its beta, as the nodes that apply them are met.
Var NormTimes(const Match& x, const Match& factor) {
  if (factor.is("rsqrt")) return BareNorm(x, factor[0]);
  if (factor.is("div") && NumberOf(factor[0]) == 1 && factor[1].is("sqrt")) {
    return BareNorm(x, factor[1][0]);
  }
  if (x.is("rms_norm") && IsRow(x[1], 1) && !x.attribute<bool>("zero_centered") &&
      factor.shape() == x[1].shape()) {
    return x.With({x[0].var(), factor.var()});
  }
  if (x.is("layer_norm") && IsRow(x[1], 1) && IsRow(x[2], 0) && factor.shape() == x[1].shape()) {
    return x.With({x[0].var(), factor.var(), x[2].var()});
  }
  return {};
}

Var NormPlus(const Match& x, const Match& beta) {
  if (!x.is("layer_norm") || !IsRow(x[2], 0) || beta.shape() != x[2].shape()) return {};
  return x.With({x[0].var(), x[1].var(), beta.var()});
}

// Activations.

bool IsMultiple(const Match& y, const Match& x, double scale) {
  const Scaled scaled = Unscale(y);
  return scaled.x == x && Near(scaled.scale, scale, x.dtype());
}

// x x x. A half type's cube may be computed in f32, so that it is rounded once.
bool IsCube(const Match& y, const Match& x) {
  const bool widened = y.is("cast") && y[0].dtype() == DType::kF32;
  return EitherWay(widened ? y[0] : y, "mul", [&](const Match& square, const Match& last) {
    return (widened ? last.is("cast") && last[0] == x : last == x) && square.is("mul") &&
           square[0] == last && square[1] == last;
  });
}

// sqrt(2 / pi) (x + 0.044715 x^3).
bool IsGeluCubic(const Match& y, const Match& x) {
  const Scaled outer = Unscale(y);
  return Near(outer.scale, std::numbers::sqrt2 * std::numbers::inv_sqrtpi, x.dtype()) &&
         EitherWay(outer.x, "add", [&](const Match& first, const Match& second) {
           const Scaled cube = Unscale(second);
           return first == x && Near(cube.scale, 0.044715, x.dtype()) && IsCube(cube.x, x);
         });
}

// 0.5 x (1 + erf(x / sqrt 2)), or its tanh form, wherever the half is.
Var SpelledGelu(const Match& y) {
  const Scaled whole = Unscale(y);
  return EitherWay(whole.x, "mul", [&](const Match& first, const Match& second) {
    const Scaled x = Unscale(first);
    const Scaled gate = Unscale(second);
    // Every type holds a half exactly.
    if (!Near(whole.scale * x.scale * gate.scale, 0.5, DType::kF32)) return Var();
    return EitherWay(gate.x, "add", [&](const Match& one, const Match& curve) {
      if (NumberOf(one) != 1) return Var();
      if (curve.is("erf") && IsMultiple(curve[0], x.x, 1 / std::numbers::sqrt2)) {
        return gelu(x.x.var());
      }
      if (curve.is("tanh") && IsGeluCubic(curve[0], x.x)) {
        return gelu(x.x.var(), {.approximate = true});
      }
      return Var();
    });
  });
}

Var SpelledSilu(const Match& x, const Match& gate) {
  return gate.is("sigmoid") && gate[0] == x ? silu(x.var()) : Var();
}

// Softmax.

bool IsPlainSoftmax(const Match& y) {
  return y.is("softmax") && y.inputs() == 1 && y.choice("causal") == "false";
}

// where(isnan(softmax), 0, softmax).
Var GuardedSoftmax(const Match& y) {
  const Match probs = y[2];
  const bool guards = NumberOf(y[1]) == 0 && y[0].is("not") && y[0][0].is("equal") &&
                      y[0][0][0] == probs && y[0][0][1] == probs;
  if (!guards || !(probs.is("biased_softmax") || IsPlainSoftmax(probs))) return {};
  return BiasedSoftmax(probs[0].var(), probs.inputs() == 2 ? probs[1].var() : Var(),
                       {probs.attribute<double>("scale"), /*clears_nan=*/true});
}

}  // namespace

Var FuseElementwise(const Match& y) {
  if (!IsFloat(y.dtype())) return {};
  if (y.is("where")) return GuardedSoftmax(y);
  if (y.is("add")) return EitherWay(y, "add", NormPlus);
  if (y.is("div") && y[1].is("sqrt")) return BareNorm(y[0], y[1][0]);
  if (const Var norm = EitherWay(y, "mul", NormTimes)) return norm;
  if (const Var activation = EitherWay(y, "mul", SpelledSilu)) return activation;
  return SpelledGelu(y);
}

Var FuseSoftmax(const Match& y) {
  if (!IsPlainSoftmax(y) || y.attribute<double>("scale") != 1) return {};
  Match logits = y[0];
  Var bias;
  if (logits.is("add")) {
    const auto are_scores = [&](const Match& x) { return x.shape() == y.shape(); };
    const int side = are_scores(logits[0]) ? 0 : 1;
    if (!are_scores(logits[side]) || logits[1 - side].rank() == 0) return {};
    bias = logits[1 - side].var();
    logits = logits[side];
  }
  auto [scores, scale] = Unscale(logits);
  Var x = scores.var();
  // PyTorch scales the queries and the keys instead. In f16 that keeps their product finite.
  if (scores.is("matmul") && y.dtype() != DType::kF16) {
    const Scaled queries = Unscale(scores[0]);
    const Scaled keys = Unscale(scores[1]);
    scale *= queries.scale * keys.scale;
    if (queries.x != scores[0] || keys.x != scores[1]) {
      x = scores.With({queries.x.var(), keys.x.var()});
    }
  }
  const bool empty_is_nan = y.attribute<bool>("empty_is_nan");
  if (bias) return BiasedSoftmax(x, bias, {.scale = scale, .empty_is_nan = empty_is_nan});
  return x.id() == y[0].var().id() ? Var()
                                   : softmax(x, {.scale = scale, .empty_is_nan = empty_is_nan});
}

Var FuseTranspose(const Match& y) {
  if (!y[0].is("transpose") || !y[0][0].is("reshape") ||
      y[0].attribute<std::vector<int64_t>>("perm") != std::vector<int64_t>{0, 2, 1}) {
    return {};
  }
  const Match x = y[0][0][0];
  if (x.rank() < 3 ||
      !std::equal(x.shape().end() - 2, x.shape().end(), y[0][0].shape().end() - 2) ||
      Layout::Dense(x.dtype(), x.shape()).Transposed().shape != y.shape()) {
    return {};
  }
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm.end()[-2], perm.back());
  return transpose(x.var(), perm);
}

}  // namespace plait::internal
