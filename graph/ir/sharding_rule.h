// What placement rules are written with.
#pragma once

#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Names each axis of a tensor, as the letters of an einsum do.
using Labels = std::vector<int>;

// In place of a label: every position needs all of this axis.
inline constexpr int kWhole = -1;

// first, first + 1, ...
Labels Consecutive(int rank, int first = 0);
// The labels of a tensor that broadcasts to `target`, whose axes have `labels`.
Labels BroadcastLabels(const Shape& shape, const Shape& target, const Labels& labels);

// Axes with one label are cut alike; if their sizes differ, in proportion. An output that lacks a
// label is summed over it, and so is partial wherever that label is cut.
struct AxisRule {
  std::vector<Labels> inputs;
  std::vector<Labels> outputs;
  // Whether it may be applied to each partial piece of its inputs instead of to their sums.
  bool linear = false;
  // The labels along which a piece's result depends on the other pieces, or on its place among
  // them. The operator sees to that itself when such a label is cut.
  Labels coupled;
};

// The rule that a node of a specialised program follows, whose vars must all be replicated. An
// operator that places by hand, as slice does, is taken to keep the axes that it leaves alone.
AxisRule RuleOf(const Program& program, const Node& node);

struct ShardingChoice {
  std::vector<Distribution> inputs;
  std::vector<Distribution> outputs;
};

// A node whose inputs have their distributions, and whose outputs are to get theirs.
struct ShardingContext {
  const Mesh& mesh;
  const Operator& op;
  VarNodes in;
  VarNodes out;
  AxisRule* followed = nullptr;  // If set, it gets a copy of the rule that is followed.

  // The way to obey `rule` on all mesh axes that moves the fewest bytes. If an input is pinned,
  // the node runs there.
  absl::StatusOr<ShardingChoice> Follow(const AxisRule& rule) const;

  // The rule of an operator whose inputs all broadcast to its output.
  absl::StatusOr<ShardingChoice> Elementwise(bool linear = false) const;

  // Leaves the inputs as they lie.
  ShardingChoice AsPlaced(std::vector<Distribution> outputs) const;
};

}  // namespace plait::internal
