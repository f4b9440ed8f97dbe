// The reductions whose gradients need elementwise functions, which themselves need `sum`.
#pragma once

#include "plait/ops/reduce/reduce.h"

namespace plait {

// Like a sum, a mean over a sharded axis moves no data and gives a partial result.
Var mean(Arg x, ReduceOptions options = {});

// Equal largest elements share the gradient.
Var max(Arg x, ReduceOptions options = {});
// So do equal smallest elements.
Var min(Arg x, ReduceOptions options = {});

namespace internal {

class Match;

// These are `max` and `min`, except that no elements give the other end of the dtype's range.
Var MaxOrLowest(Var x, ReduceOptions options);
Var MinOrHighest(Var x, ReduceOptions options);

// Returns whether `y` is a mean over the last axis that keeps the rank and the dtype.
bool IsRowMean(const Match& y);

}  // namespace internal
}  // namespace plait
