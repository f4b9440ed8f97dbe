// The pass behind `SessionOptions::quantize`.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/graph/ir/registry.h"

namespace plait::internal {

// Returns a copy of the graph in which each product with a frozen matrix of weights reads a
// quantised matrix, and so do the lookups in that matrix. Params that this leaves unread are gone.
absl::StatusOr<Graph> QuantizeProducts(const Graph& graph, const QuantizeRequest& request);

}  // namespace plait::internal
