// The terms in which operators write their sharding rules.
#pragma once

#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Labels name the axes of a tensor, as the letters of an einsum do.
using Labels = std::vector<int>;

// This label says that every position needs all of the axis.
inline constexpr int kWhole = -1;

// Returns `rank` labels that count up from `first`.
Labels Consecutive(int rank, int first = 0);
// Returns the labels of a tensor that broadcasts to `target`, whose axes have `labels`.
Labels BroadcastLabels(const Shape& shape, const Shape& target, const Labels& labels);

// Axes with the same label are split in the same way, or in proportion if their sizes differ. An
// output that lacks a label is a sum over it, so the output is partial wherever that label is
// split.
struct AxisRule {
  std::vector<Labels> inputs;
  std::vector<Labels> outputs;
  // A linear operator may be applied to each piece of partial inputs instead of to their sums.
  bool linear = false;
  // Along these labels, a piece's result depends on the other pieces or on its offset. The operator
  // handles that itself when such a label is split.
  Labels coupled;
  // A reproducible run keeps a label whole if a float output sums over it. These two fields give
  // the exceptions. A running operator uses `Piece::relay` to sum along the first such axis of its
  // first input, not counting axes of one element.
  bool running = false;
  Labels exact;  // No order can change a sum over these labels.
  // `RuleOf` sets this if the operator has no rule. Such an operator broadcasts no input.
  bool assumed = false;
};

// Returns the rule that a node follows. The program must be specialised, and its vars replicated.
// An operator that does not call `Follow`, such as slice, is assumed to keep the axes whose size it
// does not change.
AxisRule RuleOf(const Program& program, const Node& node);

struct ShardingChoice {
  std::vector<Distribution> inputs;
  std::vector<Distribution> outputs;
};

// A node whose inputs have their distributions, and whose outputs have none yet.
struct ShardingContext {
  const Mesh& mesh;
  const Operator& op;
  VarNodes in;
  VarNodes out;
  AxisRule* followed = nullptr;  // If this is set, `Follow` copies its rule here.
  bool reproducible = false;     // The choice must give the bits of one device.

  // Returns the choice that obeys `rule` on all mesh axes and moves the fewest bytes. If an input
  // is pinned to a device, the node runs there.
  absl::StatusOr<ShardingChoice> Follow(const AxisRule& rule) const;

  // Follows the rule of an operator whose inputs all broadcast to its output.
  absl::StatusOr<ShardingChoice> Elementwise(bool linear = false) const;

  // Leaves the inputs as they are placed.
  ShardingChoice AsPlaced(std::vector<Distribution> outputs) const;
};

}  // namespace plait::internal
