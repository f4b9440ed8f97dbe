// Sorting.
#pragma once

#include <optional>

#include "plait/graph/ir/graph.h"

namespace plait {

struct ArgsortOptions {
  bool descending = false;
  std::optional<Dim> count;  // If this is set, only so many indices are found, as for a top k.
};

// Returns the i64 indices that sort x along its last axis. Equal elements keep their order, and NaN
// is the largest value.
Var argsort(Arg x, ArgsortOptions options = {});

}  // namespace plait
