// Elementwise operators. Their inputs broadcast as in NumPy and must have one dtype.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/elementwise/function.h"

namespace plait {
namespace internal {

Var ApplyFunction(Function function, std::initializer_list<Arg> inputs);

}  // namespace internal

// Each row of functions.inc defines a builder, such as `Var clip(Arg x, Arg low, Arg high)`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_LIST(...) {__VA_ARGS__}
#define PLAIT_LAST_ARGS(b, ...) Arg b __VA_OPT__(, Arg __VA_ARGS__)
#define PLAIT_ARGS(a, ...) Arg a __VA_OPT__(, PLAIT_LAST_ARGS(__VA_ARGS__))
#define PLAIT_FUNCTION_WITHOUT_BUILDER(...)
#define PLAIT_FUNCTION(Id, name, inputs, ...)                                     \
  inline Var name(PLAIT_ARGS inputs) {                                            \
    return internal::ApplyFunction(internal::Function::k##Id, PLAIT_LIST inputs); \
  }
// NOLINTEND(bugprone-macro-parentheses)
#include "plait/ops/elementwise/functions.inc"
#undef PLAIT_ARGS
#undef PLAIT_LAST_ARGS
#undef PLAIT_LIST

inline Var operator+(Arg a, Arg b) { return add(a, b); }
inline Var operator-(Arg a, Arg b) { return sub(a, b); }
inline Var operator*(Arg a, Arg b) { return mul(a, b); }
inline Var operator/(Arg a, Arg b) { return div(a, b); }
inline Var operator-(Arg x) { return neg(x); }

// Graph files call this `not`, which is a keyword in C++.
inline Var logical_not(Arg x) { return internal::ApplyFunction(internal::Function::kNot, {x}); }

struct GeluOptions {
  bool approximate = false;  // This selects the tanh form.
};
Var gelu(Arg x, GeluOptions options = {});

}  // namespace plait
