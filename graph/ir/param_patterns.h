// Chooses params by their names, to train them or to split them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/graph/ir/graph.h"

namespace plait {

// Returns the float params that some shell pattern matches, for an optimiser of this loss. A
// pattern that starts with "!" takes back what earlier ones matched. Scalars, buffers and params
// that the loss does not depend on are chosen only by their full names.
absl::StatusOr<std::vector<Var>> MatchParams(Var loss, const std::vector<std::string>& patterns);

// Returns the names of the inputs, params and states that a shell pattern matches, for a placement.
// Params that are scalars or buffers are chosen only by their full names.
std::set<std::string> MatchDeclared(const Graph& graph, const std::string& pattern);

// Returns a sentence that counts the params that optimisers train, and names those that
// `MatchParams` left out. It is empty if there is no optimiser.
std::string DescribeTraining(const Graph& graph);

}  // namespace plait
