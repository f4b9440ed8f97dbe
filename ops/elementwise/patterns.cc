#include "plait/ops/elementwise/patterns.h"

#include <cmath>
#include <numbers>

#include "plait/ops/elementwise/elementwise.h"

namespace plait::internal {
namespace {

// Exporters round their constants in several ways, and a half type rounds them again.
bool Near(double value, double wanted, DType dtype) {
  const double tolerance = dtype == DType::kBF16 ? 0x1p-8 : dtype == DType::kF16 ? 0x1p-11 : 0;
  return std::abs(value - wanted) <= (tolerance + 1e-6) * std::abs(wanted);
}

bool IsMultiple(const Match& y, const Match& x, double scale) {
  const Scaled scaled = Unscale(y);
  return scaled.x == x && Near(scaled.scale, scale, x.dtype());
}

// Matches x^3. The cube of a half type may be computed in f32, so that it is rounded only once.
bool IsCube(const Match& y, const Match& x) {
  const bool widened = Is(y, Kind::kCast) && y[0].dtype() == DType::kF32;
  return EitherOrder(widened ? y[0] : y, Function::kMul,
                     [&](const Match& square, const Match& last) {
                       return (widened ? Is(last, Kind::kCast) && last[0] == x : last == x) &&
                              Is(square, Function::kMul) && square[0] == last && square[1] == last;
                     });
}

// Matches sqrt(2 / pi) (x + 0.044715 x^3).
bool IsGeluCubic(const Match& y, const Match& x) {
  const Scaled outer = Unscale(y);
  return Near(outer.scale, std::numbers::sqrt2 * std::numbers::inv_sqrtpi, x.dtype()) &&
         EitherOrder(outer.x, Function::kAdd, [&](const Match& first, const Match& second) {
           const Scaled cube = Unscale(second);
           return first == x && Near(cube.scale, 0.044715, x.dtype()) && IsCube(cube.x, x);
         });
}

// Matches 0.5 x (1 + erf(x / sqrt 2)) or its tanh form, with the 0.5 on any of the factors.
Var MatchGelu(const Match& y) {
  const Scaled whole = Unscale(y);
  return EitherOrder(whole.x, Function::kMul, [&](const Match& first, const Match& second) {
    const Scaled x = Unscale(first);
    const Scaled gate = Unscale(second);
    // Every float type holds 0.5 exactly.
    if (!Near(whole.scale * x.scale * gate.scale, 0.5, DType::kF32)) return Var();
    return EitherOrder(gate.x, Function::kAdd, [&](const Match& one, const Match& curve) {
      if (NumberOf(one) != 1) return Var();
      if (Is(curve, Function::kErf) && IsMultiple(curve[0], x.x, 1 / std::numbers::sqrt2)) {
        return gelu(x.x.var());
      }
      if (Is(curve, Function::kTanh) && IsGeluCubic(curve[0], x.x)) {
        return gelu(x.x.var(), {.approximate = true});
      }
      return Var();
    });
  });
}

Var MatchSilu(const Match& x, const Match& gate) {
  return Is(gate, Function::kSigmoid) && gate[0] == x ? silu(x.var()) : Var();
}

}  // namespace

std::optional<double> NumberOf(const Match& x, int most_axes) {
  if (!Is(x, Kind::kLiteral) || x.rank() > most_axes || ElementCount(x.shape()) != 1) {
    return std::nullopt;
  }
  absl::StatusOr<Tensor> value = LiteralAs(x.dtype(), AttributeOf<Tensor>(*x.op(), "value"));
  if (value.ok()) value = Cast(*value, DType::kF32);
  if (!value.ok()) return std::nullopt;
  return value->Values<float>()->front();
}

Scaled Unscale(const Match& y) {
  Scaled result{y};
  for (int turn = 0; turn < 3 && (Is(result.x, Function::kMul) || Is(result.x, Function::kDiv));
       ++turn) {
    const Match x = result.x;
    const int side = Is(x, Function::kMul) && NumberOf(x[0]) ? 0 : 1;
    const double number = NumberOf(x[side]).value_or(0);
    if (number == 0 || !std::isfinite(number)) break;
    result = {x[1 - side], Is(x, Function::kMul) ? result.scale * number : result.scale / number};
  }
  return result;
}

Var FuseActivation(const Match& y) {
  if (!IsFloat(y.dtype())) return {};
  const Var fused = EitherOrder(y, Function::kMul, MatchSilu);
  return fused ? fused : MatchGelu(y);
}

}  // namespace plait::internal
