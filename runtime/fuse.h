// The pass that joins kernels.
#pragma once

#include "plait/runtime/plan.h"

namespace plait::internal {

// Replaces each chain of CPU kernels that feed one another, and can be cut into the same tiles, by
// one kernel. What only the chain reads then exists a tile at a time: that gives products their
// epilogues, and attention no tensor of scores. No bit of a result changes.
Plan Fuse(Plan plan);

}  // namespace plait::internal
