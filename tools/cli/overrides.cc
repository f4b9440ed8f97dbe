#include "plait/tools/cli/overrides.h"

#include <algorithm>
#include <set>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {
namespace {

using Sizes = std::vector<std::pair<std::string, int64_t>>;

// Splits the text at the last `separator`. If there is none, the second part is empty.
std::pair<std::string, std::string> SplitAtLast(const std::string& text, char separator) {
  const size_t at = text.rfind(separator);
  return {text.substr(0, at), at == std::string::npos ? "" : text.substr(at + 1)};
}

absl::StatusOr<Sizes> ParseSizes(std::string_view option,
                                 const std::vector<std::string>& assignments) {
  Sizes sizes;
  std::set<std::string> names;
  for (const std::string& assignment : assignments) {
    const auto [name, number] = SplitAtLast(assignment, '=');
    if (name.empty() || !absl::SimpleAtoi(number, &sizes.emplace_back(name, 0).second)) {
      return BadUsage(option, ": expected NAME=N, not \"", assignment, "\"");
    }
    if (!names.insert(name).second) return BadUsage(option, ": \"", name, "\" is given twice");
  }
  return sizes;
}

absl::Status ApplyShard(const std::string& rule, Graph& graph) {
  const auto [glob, how] = SplitAtLast(rule, '=');
  const auto [mesh_axis, cut] = SplitAtLast(how, ':');
  const auto [axis, unit] = SplitAtLast(cut, '/');
  Shard shard;
  if (mesh_axis.empty() || !absl::SimpleAtoi(axis, &shard.axis) ||
      (axis != cut && !absl::SimpleAtoi(unit, &shard.unit))) {
    return BadUsage("--shard: expected GLOB=AXIS:DIM[/UNIT], not \"", rule, "\"");
  }
  const std::set<std::string> matched = MatchDeclared(graph, glob);
  graph.EditPlacements([&](const std::string& name, Placement& placement) {
    if (!matched.contains(name)) return;
    placement.device.reset();
    placement.axes[mesh_axis] = shard;
  });
  if (!matched.empty()) return absl::OkStatus();
  return BadUsage("--shard: no input or param matches \"", glob, "\"");
}

}  // namespace

absl::Status ApplyOverrides(const Options& options, Graph& graph) {
  ABSL_ASSIGN_OR_RETURN(const Sizes mesh, ParseSizes("--mesh", options.mesh));
  for (const auto& [axis, size] : mesh) graph.SetMeshAxis(axis, size);
  for (const std::string& rule : options.shards) ABSL_RETURN_IF_ERROR(ApplyShard(rule, graph));
  if (!options.weights.empty()) {
    // A plan, or a run that resumes, might never open it.
    ABSL_RETURN_IF_ERROR(TensorFile::Open(options.weights).status());
    graph.SetWeights(options.weights);
  }
  const std::vector<std::string> declared = graph.outputs();
  std::set<std::string_view> outputs(declared.begin(), declared.end());
  for (const std::string& name : options.fetches) {
    if (!outputs.insert(name).second) continue;
    const absl::StatusOr<Var> var = graph.Find(name);
    if (!var.ok()) return BadUsage("--fetch: ", var.status().message());
    graph.Output(name, *var);
  }
  return absl::OkStatus();
}

absl::StatusOr<DimSizes> ParseDims(const std::vector<std::string>& assignments) {
  ABSL_ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes("--dim", assignments));
  return DimSizes(sizes.begin(), sizes.end());
}

}  // namespace plait::cli
