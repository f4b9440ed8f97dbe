// The value of each function of functions.inc, written once for every back end.
//
// A back end includes this inside a namespace of its own. There it has defined PLAIT_FORMULA, which
// goes before a function; `Vec`, which is one f32 or a vector of them; and for that type Highway's
// Abs, Floor, IfThenElse, IsNaN, MulAdd, Neg, Or, Round and Sqrt, with Splat, Truth, Polynomial,
// BoundedExp, Reciprocal, Quotient, Remainder, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf and Pow.
// V is Vec or Integer.

// Both give NaN if either operand is NaN.
template <class V>
PLAIT_FORMULA V Greatest(V a, V b) {
  return IfThenElse(Or(b < a, IsNaN(a)), a, b);
}
template <class V>
PLAIT_FORMULA V Least(V a, V b) {
  return IfThenElse(Or(a < b, IsNaN(a)), a, b);
}

// This holds sigmoid(x) and 1 - sigmoid(x), each of which is accurate where it is small.
struct Logistic {
  Vec rising;
  Vec falling;
};

PLAIT_FORMULA Logistic LogisticOf(Vec x) {
  const Vec e = BoundedExp(Neg(Abs(x)));
  const Vec large = Reciprocal(Splat(1) + e);
  const Vec small = e * large;
  return {IfThenElse(x < Splat(0), small, large), IfThenElse(x < Splat(0), large, small)};
}

PLAIT_FORMULA Vec Sigmoid(Vec x) { return LogisticOf(x).rising; }

// Returns the derivative of x * sigmoid(u), where `slope` is du / dx.
PLAIT_FORMULA Vec GatedSlope(Vec x, Vec u, Vec slope) {
  const Logistic s = LogisticOf(u);
  return MulAdd(s.rising * s.falling * x, slope, s.rising);
}

PLAIT_FORMULA Vec GeluGate(Vec x) { return x * Polynomial(x * x, kGeluLinear, kGeluCubic); }
PLAIT_FORMULA Vec GeluGateSlope(Vec x) { return Polynomial(x * x, kGeluLinear, 3 * kGeluCubic); }

PLAIT_FORMULA Vec Gaussian(Vec x) { return BoundedExp(x * Splat(-0.5F) * x); }
PLAIT_FORMULA Vec NormalDensity(Vec x) { return Gaussian(x) * Splat(0.398942280F); }

// Returns Phi(x). Its tail is exp(-x^2 / 2) times a minimax polynomial in 1 / (1 + |x| / 4), which
// is accurate to 5e-8.
PLAIT_FORMULA Vec NormalCdf(Vec x) {
  const Vec t = Reciprocal(Polynomial(Abs(x), 1.0F, 0.25F));
  const Vec fit =
      Polynomial(t, 0.0998048961F, 0.0983967751F, 0.104566428F, 0.0298426164F, 0.208770984F,
                 -0.215658788F, 0.304553533F, -0.156808207F, 0.0265317377F);
  const Vec tail = fit * t * Gaussian(x);
  return IfThenElse(x < Splat(0), tail, Splat(1) - tail);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_FUNCTION(Id, name, inputs, onnx, takes, trait, summary, value, ...) \
  struct Id##Formula {                                                            \
    static constexpr int kArity = ArityOf(PLAIT_TEXT inputs);                     \
    static constexpr bool kTakesIntegers = Takes::takes != Takes::kFloats;        \
    template <class V>                                                            \
    static PLAIT_FORMULA V Of(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {  \
      return value;                                                               \
    }                                                                             \
  };
// NOLINTEND(bugprone-macro-parentheses)
#include "plait/ops/elementwise/functions.inc"

// Calls `visit` with the function's formula struct.
template <class Visit>
PLAIT_FORMULA auto WithFormula(Function function, const Visit& visit) {
  switch (function) {
#define PLAIT_FUNCTION(Id, ...) \
  case Function::k##Id:         \
    return visit(Id##Formula());
#include "plait/ops/elementwise/functions.inc"
  }
  __builtin_unreachable();
}
