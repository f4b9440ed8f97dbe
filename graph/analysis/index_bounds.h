// Bounds on integer vars that serve as indices.
#pragma once

#include <optional>
#include <span>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

// Every element is `stride` times the number of its row, plus an offset within the bounds.
struct IndexBounds {
  int64_t least = 0;
  int64_t most = 0;
  int64_t stride = 0;
};

// Returns the bounds of the first output of a node in a specialised program. `known` is indexed by
// var. There are none unless the node only makes, picks, adds, subtracts or scales small integers.
std::optional<IndexBounds> BoundsOf(const Program& program, const Node& node,
                                    std::span<const std::optional<IndexBounds>> known);

}  // namespace plait::internal
