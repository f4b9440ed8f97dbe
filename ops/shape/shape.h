// Operators that rearrange elements. All but `concat` are views wherever strides allow.
#pragma once

#include <optional>
#include <source_location>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

// One size may be -1, which stands for whatever is left. A sharded x stays sharded if the new shape
// keeps each piece together.
Var reshape(Arg x, std::vector<Dim> shape);

// Axis i of the result is axis perm[i] of x.
Var transpose(Arg x, std::vector<int64_t> perm);

// Broadcasts x together with `shape`.
Var expand(Arg x, std::vector<Dim> shape);

// A slice is Python's x[start:stop] along one axis.
struct SliceOptions {
  int64_t axis = 0;
  Dim start = 0;
  std::optional<Dim> stop;
};
Var slice(Arg x, SliceOptions options);

Var concat(const std::vector<Var>& parts, int64_t axis,
           SourceLocation where = std::source_location::current());

// Returns x, but lets no gradient flow back to it.
Var stop_grad(Arg x);

namespace internal {

// Appends an axis of size 1.
Var AsColumn(Var x);

}  // namespace internal
}  // namespace plait
