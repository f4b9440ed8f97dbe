// Operators that rearrange elements. All but `concat` are views wherever strides allow.
#pragma once

#include <optional>
#include <source_location>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

// One size may be -1, for whatever is left. A shard survives if no piece is cut.
Var reshape(Arg x, std::vector<Dim> shape);

// Axis i of the result is axis perm[i] of x.
Var transpose(Arg x, std::vector<int64_t> perm);

// x, broadcast together with `shape`.
Var expand(Arg x, std::vector<Dim> shape);

// As Python's x[start:stop] along one axis.
struct SliceOptions {
  int64_t axis = 0;
  Dim start = 0;
  std::optional<Dim> stop;
};
Var slice(Arg x, SliceOptions options);

Var concat(const std::vector<Var>& parts, int64_t axis,
           std::source_location where = std::source_location::current());

// x, through which no gradient flows.
Var stop_grad(Arg x);

}  // namespace plait
