// Finds the nodes that can run on one micro-batch at a time.
#pragma once

#include <optional>
#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Says how each micro-batch sees a var: some of its rows, or a term of it. Without a value, each
// sees all of it.
using Cut = std::optional<MicroBatch>;

// Returns the axis that has the rows, if one does.
inline std::optional<int> AxisOfRows(const Cut& cut) { return cut ? cut->axis : std::nullopt; }

struct NodeCuts {
  std::vector<Cut> inputs;
  std::vector<Cut> outputs;  // Each has a value.
};

struct Batch {
  int64_t rows = 0;
  std::vector<VarId> inputs;  // The first axis of each is a multiple of `rows`.
};

// The batch is the first axis of the first input that names that axis, as with `--batch`. If none
// does, the first input that is split along that axis decides, or else the first that has one.
Batch BatchOf(const Program& program);

// Follows the rows of a batch of two or more through a partitioned program. For each node, it
// returns how the node's vars are cut, or nothing if the node must run on the whole batch. `reads`
// is as `Program::CountReads` gives it.
std::vector<std::optional<NodeCuts>> FindCuts(const Program& program, const Batch& batch,
                                              const std::vector<int>& reads);

}  // namespace plait::internal
