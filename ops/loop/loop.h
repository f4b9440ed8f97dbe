// Loops and branches that named dims decide. They are unrolled in each plan.
#pragma once

#include <optional>
#include <source_location>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

struct LoopOptions {
  Dim count;
  // In the body, this named dim is the number of turns that are done.
  std::optional<Dim> index;
};

// Starts from `first`, and replaces those values by `next` at each turn. Only the nodes that the
// result needs are planned, so a count of 0 or 1 chooses between two branches.
std::vector<Var> loop(const std::vector<Var>& first, const std::vector<Var>& next,
                      LoopOptions options, SourceLocation where = std::source_location::current());

// Returns the value that an output of the loop with this index has before a turn. Its shape may
// depend on the index.
Var carried(Graph& graph, Dim index, std::vector<Dim> shape, DType dtype = DType::kF32,
            int64_t output = 0, SourceLocation where = std::source_location::current());

}  // namespace plait
