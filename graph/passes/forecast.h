// Estimates the number of instructions in a plan, without the time or the memory to build it.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "plait/graph/ir/program.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Lowers a node on pieces that nothing computes, and returns the builder that counted its
// instructions. A pinned var is moved to the first position if the mesh has no other.
PlanBuilder LowerAlone(const Program& program, const Node& node, const Mesh& mesh,
                       std::vector<bool> needed);

// The forecast lowers nodes into a builder that only counts. It reuses a count for all nodes that
// have the same operator and attributes, and whose vars are split over the same mesh axes.
class Forecast {
 public:
  // `program` must have all its nodes, none of which is placed yet.
  Forecast(const Program& program, const Mesh& mesh);

  // Takes the reshards that a node needs, followed by the node. Returns an error once the plan is
  // past its limit.
  absl::Status Add(std::span<const Node> nodes);

 private:
  bool IsRead(VarId var) const { return var >= Count(reads_) || reads_[var] > 0; }
  std::string KeyOf(const Node& node) const;
  int64_t CountInstructions(const Node& node) const;

  const Program& program_;
  const Mesh& mesh_;
  // This is indexed by var. It is empty if the plan is too small to need a forecast.
  std::vector<int> reads_;
  std::map<std::string, int64_t> counts_;
  int64_t instructions_ = 0;
};

}  // namespace plait::internal
