// Elementwise operators. Operands broadcast as in NumPy and must have one dtype.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {
namespace internal {

// The elementwise operator that has this name in graph files.
Var ApplyFunction(std::string_view name, std::initializer_list<Arg> inputs);

}  // namespace internal

inline Var add(Arg a, Arg b) { return internal::ApplyFunction("add", {a, b}); }
inline Var sub(Arg a, Arg b) { return internal::ApplyFunction("sub", {a, b}); }
inline Var mul(Arg a, Arg b) { return internal::ApplyFunction("mul", {a, b}); }
inline Var div(Arg a, Arg b) { return internal::ApplyFunction("div", {a, b}); }
inline Var pow(Arg a, Arg b) { return internal::ApplyFunction("pow", {a, b}); }
inline Var maximum(Arg a, Arg b) { return internal::ApplyFunction("maximum", {a, b}); }
inline Var minimum(Arg a, Arg b) { return internal::ApplyFunction("minimum", {a, b}); }
inline Var neg(Arg x) { return internal::ApplyFunction("neg", {x}); }
inline Var abs(Arg x) { return internal::ApplyFunction("abs", {x}); }
inline Var clip(Arg x, Arg low, Arg high) {
  return internal::ApplyFunction("clip", {x, low, high});
}

inline Var operator+(Arg a, Arg b) { return add(a, b); }
inline Var operator-(Arg a, Arg b) { return sub(a, b); }
inline Var operator*(Arg a, Arg b) { return mul(a, b); }
inline Var operator/(Arg a, Arg b) { return div(a, b); }
inline Var operator-(Arg x) { return neg(x); }

// These three give bool.
inline Var equal(Arg a, Arg b) { return internal::ApplyFunction("equal", {a, b}); }
inline Var less(Arg a, Arg b) { return internal::ApplyFunction("less", {a, b}); }
inline Var logical_not(Arg x) { return internal::ApplyFunction("not", {x}); }

// `a` where the condition, of bool or integers, is nonzero, and `b` elsewhere.
inline Var where(Arg condition, Arg a, Arg b) {
  return internal::ApplyFunction("where", {condition, a, b});
}

inline Var exp(Arg x) { return internal::ApplyFunction("exp", {x}); }
inline Var log(Arg x) { return internal::ApplyFunction("log", {x}); }
inline Var sqrt(Arg x) { return internal::ApplyFunction("sqrt", {x}); }
inline Var rsqrt(Arg x) { return internal::ApplyFunction("rsqrt", {x}); }
inline Var sin(Arg x) { return internal::ApplyFunction("sin", {x}); }
inline Var cos(Arg x) { return internal::ApplyFunction("cos", {x}); }
inline Var erf(Arg x) { return internal::ApplyFunction("erf", {x}); }
inline Var tanh(Arg x) { return internal::ApplyFunction("tanh", {x}); }
inline Var sigmoid(Arg x) { return internal::ApplyFunction("sigmoid", {x}); }
inline Var relu(Arg x) { return internal::ApplyFunction("relu", {x}); }
inline Var silu(Arg x) { return internal::ApplyFunction("silu", {x}); }

struct GeluOptions {
  bool approximate = false;  // The tanh form.
};
Var gelu(Arg x, GeluOptions options = {});

// Floats round half to even. Integers drop the fraction and clamp to their range; NaN gives 0.
Var cast(Arg x, DType dtype);

}  // namespace plait
