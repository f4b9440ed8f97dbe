// Operators that say where a value is to lie.
#pragma once

#include <source_location>
#include <vector>

#include "plait/comm/gather_schedule.h"
#include "plait/graph/graph.h"

namespace plait {

// For each pinned piece, the concatenation of all of them on that piece's comp node. Sizes along
// the axis may differ or be 0, and pieces may share a comp node.
struct AllGatherOptions {
  int64_t axis = 0;
  GatherSchedule schedule = GatherSchedule::kAuto;
};
std::vector<Var> all_gather(const std::vector<Var>& pieces, AllGatherOptions options = {},
                            std::source_location where = std::source_location::current());

// x, whole, pinned to a mesh position.
Var copy(Arg x, int64_t device);

// The same value, lying another way.
Var redistribute(Arg x, Placement placement);

}  // namespace plait
