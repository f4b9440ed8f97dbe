// Operators that say where a value is to lie.
#pragma once

#include <source_location>
#include <vector>

#include "plait/comm/collectives/gather_schedule.h"
#include "plait/graph/ir/graph.h"

namespace plait {

// Joins pinned pieces along an axis, and gives each piece's comp node the result. The pieces may
// be uneven or empty, and need not be on different comp nodes.
struct AllGatherOptions {
  int64_t axis = 0;
  GatherSchedule schedule = GatherSchedule::kAuto;
};
std::vector<Var> all_gather(const std::vector<Var>& pieces, AllGatherOptions options = {},
                            std::source_location where = std::source_location::current());

// x, whole, pinned to a mesh position.
Var copy(Arg x, int64_t device);

// x, with a new placement.
Var redistribute(Arg x, Placement placement);

}  // namespace plait
