// The patterns of fused activations, and what other families need to match arithmetic.
#pragma once

#include <optional>

#include "plait/graph/ir/match.h"
#include "plait/ops/elementwise/function.h"

namespace plait::internal {

std::optional<Function> FunctionOf(const Operator& op);
bool Is(const Match& x, Function function);

// Returns the value of `x` if it is a constant of one element, with at most so many axes.
std::optional<double> NumberOf(const Match& x, int most_axes = 0);

// If `y` applies `function`, calls `attempt` on its two inputs in each order, and returns the first
// result that is true.
template <class Attempt>
auto EitherOrder(const Match& y, Function function, const Attempt& attempt) {
  using Result = decltype(attempt(y, y));
  if (!Is(y, function)) return Result();
  const Result first = attempt(y[0], y[1]);
  return first ? first : attempt(y[1], y[0]);
}

struct Scaled {
  Match x;
  double scale = 1;
};

// Splits `y` into a var and its constant factors.
Scaled Unscale(const Match& y);

// Matches SiLU and both forms of GELU.
Var FuseActivation(const Match& y);

}  // namespace plait::internal
