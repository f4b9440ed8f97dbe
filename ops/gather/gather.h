// The lookup of rows by index.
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

namespace internal {

// Returns the gradient of `table`, given that of `gather(table, ids)`. It does not read the table.
Var ScatterRows(Var dy, Var ids, Var table);

}  // namespace internal

}  // namespace plait
