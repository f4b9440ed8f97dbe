// The graphs that `plait check` compares a graph with. They are made by editing its graph file.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "plait/plait.h"

namespace plait::cli {

// The names in one `grad` node.
struct GradientRequest {
  std::vector<std::string> of;
  std::vector<std::string> seeds;
  std::vector<std::string> wrt;
  std::vector<std::string> out;
};

// Each twin has one mesh position.
class ReferenceGraphs {
 public:
  static absl::StatusOr<ReferenceGraphs> Of(const Graph& graph);

  const std::vector<GradientRequest>& requests() const { return requests_; }
  // The least precise float type that the output depends on.
  DType CoarsestFor(const std::string& output) const { return coarsest_.at(output); }

  // With the graph's own types and outputs.
  absl::StatusOr<Graph> Plain() const;

  // In f32. Its outputs are the vars of the request, and those that `stop_grad` makes.
  absl::StatusOr<Graph> Widened(const GradientRequest& request) const;

  // In f32, with an input `NudgeOf(var)` that is added to each var in `wrt`. What `stop_grad` made
  // is an input too, which nudges leave alone. Its outputs are `of`. `values` are `Widened`'s.
  absl::StatusOr<Graph> Nudged(const GradientRequest& request, const TensorMap& values) const;
  static std::string NudgeOf(const std::string& var) { return var + " (nudge)"; }

 private:
  std::shared_ptr<const nlohmann::json> file_;
  std::vector<GradientRequest> requests_;
  std::map<std::string, DType> coarsest_;
};

}  // namespace plait::cli
