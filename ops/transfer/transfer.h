// Operators that say where a value is placed.
#pragma once

#include <source_location>
#include <vector>

#include "plait/comm/collectives/gather_schedule.h"
#include "plait/graph/ir/graph.h"

namespace plait {

// `all_gather` concatenates pinned pieces along an axis, and gives the result to the comp node of
// each piece. The pieces may be uneven or empty, and several may be on one comp node.
struct AllGatherOptions {
  int64_t axis = 0;
  GatherSchedule schedule = GatherSchedule::kAuto;
};
std::vector<Var> all_gather(const std::vector<Var>& pieces, AllGatherOptions options = {},
                            SourceLocation where = std::source_location::current());

// Returns the whole of x, pinned to a mesh position.
Var copy(Arg x, int64_t device);

// Returns x with a new placement.
Var redistribute(Arg x, Placement placement);

}  // namespace plait
