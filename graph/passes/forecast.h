// Estimating how many instructions a plan will have, without the time or the memory to build it.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Lowers one node of each kind into a builder that only counts. Nodes are of a kind if they have
// the same operator and attributes, and their vars are cut along the same axes.
class Forecast {
 public:
  // `program` has all its nodes, which are yet to be placed.
  Forecast(const Program& program, const Mesh& mesh);

  // Takes a node that was just placed, after the reshards that it needs. An error once the plan is
  // past its limit.
  absl::Status Add(std::span<const Node> nodes);

 private:
  bool IsRead(VarId var) const { return var >= Count(read_) || read_[var]; }
  bool IsComputed(const Node& node) const;
  std::string KindOf(const Node& node) const;
  int64_t Rehearse(const Node& node) const;

  const Program& program_;
  const Mesh& mesh_;
  std::vector<bool> read_;  // By var. Empty if the plan is too small to need a forecast.
  std::map<std::string, int64_t> kinds_;
  int64_t instructions_ = 0;
};

}  // namespace plait::internal
