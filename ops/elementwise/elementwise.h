// Elementwise operators. Their inputs broadcast as in NumPy and must have one dtype.
#pragma once

#include <concepts>
#include <span>
#include <variant>

#include "plait/graph/ir/graph.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/elementwise/function.h"

namespace plait {

// A function of several inputs takes numbers as well as vars: `x * 0.5`, `maximum(x, 0)`. A number
// has the dtype of the vars. It is a mistake if an integer dtype cannot hold it exactly. If a half
// type cannot, the arithmetic is done in f32 and its result is rounded once.
struct ArgOrNumber : Var {
  // NOLINTBEGIN(google-explicit-constructor)
  ArgOrNumber(Arg var) : Var(var), where(var.where) {}
  ArgOrNumber(Var var, SourceLocation call = std::source_location::current())
      : Var(var), where(call) {}
  ArgOrNumber(std::floating_point auto value, SourceLocation call = std::source_location::current())
      : where(call), number(static_cast<double>(value)) {}
  ArgOrNumber(std::integral auto value, SourceLocation call = std::source_location::current())
      : where(call), number(static_cast<int64_t>(value)) {}
  // NOLINTEND(google-explicit-constructor)

  SourceLocation where;
  std::variant<std::monostate, int64_t, double> number;
};

namespace internal {

Var ApplyFunction(Function function, std::span<const ArgOrNumber> inputs);
inline Var ApplyFunction(Function function, std::initializer_list<ArgOrNumber> inputs) {
  return ApplyFunction(function, std::span(inputs));
}

}  // namespace internal

// Each row of functions.inc defines a builder, such as `exp(x)` or `clip(x, low, high)`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_LIST(...) {__VA_ARGS__}
#define PLAIT_LAST_ARGS(b, ...) ArgOrNumber b __VA_OPT__(, ArgOrNumber __VA_ARGS__)
#define PLAIT_ARGS(a, ...) Arg##__VA_OPT__(OrNumber) a __VA_OPT__(, PLAIT_LAST_ARGS(__VA_ARGS__))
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

inline Var operator+(ArgOrNumber a, ArgOrNumber b) { return add(a, b); }
inline Var operator-(ArgOrNumber a, ArgOrNumber b) { return sub(a, b); }
inline Var operator*(ArgOrNumber a, ArgOrNumber b) { return mul(a, b); }
inline Var operator/(ArgOrNumber a, ArgOrNumber b) { return div(a, b); }
inline Var operator-(Arg x) { return neg(x); }

// Graph files call this `not`, which is a keyword in C++.
inline Var logical_not(Arg x) { return internal::ApplyFunction(internal::Function::kNot, {x}); }

struct GeluOptions {
  bool approximate = false;  // This selects the tanh form.
};
Var gelu(Arg x, GeluOptions options = {});

}  // namespace plait
