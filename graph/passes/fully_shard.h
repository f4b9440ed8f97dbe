// What the passes of full sharding share with the pass that cuts micro-batches.
#pragma once

#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Returns, for each node of a partitioned program, whether it takes a whole term of a fully sharded
// param's gradient towards its shards. Such a node is a reshard, or one that comes before a reshard
// and keeps the term's size, as a transpose does.
std::vector<bool> ScatteringNodes(const Program& program);

}  // namespace plait::internal
