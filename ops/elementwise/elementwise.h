// Elementwise operators. Operands broadcast as in NumPy and must have one dtype.
#pragma once

#include "plait/graph/graph.h"

namespace plait {

Var add(Arg a, Arg b);
Var sub(Arg a, Arg b);
Var mul(Arg a, Arg b);
Var div(Arg a, Arg b);
Var pow(Arg a, Arg b);
Var maximum(Arg a, Arg b);
Var minimum(Arg a, Arg b);
Var neg(Arg x);

inline Var operator+(Arg a, Arg b) { return add(a, b); }
inline Var operator-(Arg a, Arg b) { return sub(a, b); }
inline Var operator*(Arg a, Arg b) { return mul(a, b); }
inline Var operator/(Arg a, Arg b) { return div(a, b); }
inline Var operator-(Arg x) { return neg(x); }

// These three give bool.
Var equal(Arg a, Arg b);
Var less(Arg a, Arg b);
Var logical_not(Arg x);  // "not" in a graph file.

// `a` where the condition, of bool or integers, is nonzero, and `b` elsewhere.
Var where(Arg condition, Arg a, Arg b);

Var exp(Arg x);
Var log(Arg x);
Var sqrt(Arg x);
Var rsqrt(Arg x);
Var sin(Arg x);
Var cos(Arg x);
Var erf(Arg x);
Var tanh(Arg x);
Var sigmoid(Arg x);
Var relu(Arg x);
Var silu(Arg x);

struct GeluOptions {
  bool approximate = false;  // The tanh form.
};
Var gelu(Arg x, GeluOptions options = {});

// Floats round half to even. Integers drop the fraction and clamp to their range; NaN gives 0.
Var cast(Arg x, DType dtype);

}  // namespace plait
