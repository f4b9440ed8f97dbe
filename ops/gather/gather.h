// Reading and writing rows by index.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

struct GatherOptions {
  int64_t axis = 0;
};

// This is NumPy's `take`: the axis of `table` is replaced by the axes of `ids`. A negative id
// counts from the end, and an id out of range fails the run. If the axis is sharded, the result is
// partial.
Var gather(Arg table, Arg ids, GatherOptions options = {});

enum class ScatterReduction : uint8_t { kNone, kAdd, kMul, kMax, kMin };

struct ScatterOptions {
  int64_t axis = 0;
  ScatterReduction reduction = ScatterReduction::kNone;
};

// Returns the table, with `rows` at the places that `gather` would read. They replace its entries
// or are combined with them, in the order of the ids. `rows` has the shape of that gather's result.
Var scatter(Arg table, Arg ids, Arg rows, ScatterOptions options = {});

namespace internal {

// Returns the gradient of `table`, given that of `gather(table, ids)`. It does not read the table.
Var ScatterRows(Var dy, Var ids, Var table);

}  // namespace internal

}  // namespace plait
