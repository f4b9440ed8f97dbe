// Uses one graph as a part of another.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/graph/ir/graph.h"

namespace plait {

// Adds the nodes of `model` to `graph`, and returns its outputs. They read `inputs` in place of the
// model's own, in that order. Its params become NAME.PARAM, and calls with one name share them.
absl::StatusOr<std::vector<Var>> AddModel(Graph& graph, const Graph& model, const std::string& name,
                                          const std::vector<Var>& inputs);

}  // namespace plait
