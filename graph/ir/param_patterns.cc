#include "plait/graph/ir/param_patterns.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/operator.h"

namespace plait {
namespace internal {
namespace {

// Returns, for each var, whether the gradient of the loss flows to it.
std::vector<bool> ReachedFrom(const Program& program, VarId loss) {
  std::vector<bool> reached(program.vars.size());
  reached[loss] = true;
  for (const Node& node : std::views::reverse(program.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](VarId var) { return reached[var]; })) continue;
    const OperatorInfo info = node.op->info();
    for (int i = 0; const VarId input : node.inputs) {
      if (info.PassesGradientTo(i++)) reached[input] = true;
    }
  }
  return reached;
}

std::string_view ReasonToLeaveOut(const Declaration& param, bool reached) {
  if (param.buffer) return "constants, statistics and what an exporter folded";
  if (!reached) return "those that the loss does not depend on";
  return param.shape.empty() ? "scalars, which must be named in full" : "";
}

std::string Listed(std::vector<std::string> names) {
  constexpr size_t kMostNamed = 20;
  if (const size_t count = names.size(); count > kMostNamed) {
    names.resize(kMostNamed);
    names.push_back(absl::StrCat("and ", count - kMostNamed, " more"));
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<Var>> MatchParams(Var loss, const std::vector<std::string>& patterns) {
  using internal::BadInput;
  if (!loss) return BadInput("the loss is a null var");
  internal::Program& program = *loss.program();
  const std::vector<Declaration>& params = program.params.declared;
  std::map<int, bool> matched;  // The value says whether the param was named in full.
  for (const std::string& given : patterns) {
    const bool takes_back = given.starts_with('!');
    const std::string pattern = given.substr(takes_back ? 1 : 0);
    bool matches = false;
    for (int i = 0; i < internal::Count(params); ++i) {
      if (!IsFloat(params[i].dtype) || !params[i].Matches(pattern)) continue;
      matches = true;
      matched[i] |= pattern == params[i].name;
      if (takes_back) matched.erase(i);
    }
    if (matches) continue;
    return BadInput("no float param matches \"", pattern, "\"",
                    params.empty() ? "" : "; params have names such as " + params.back().name);
  }

  const std::vector<bool> reached = internal::ReachedFrom(program, loss.id());
  std::vector<Var> chosen;
  for (const auto& [i, in_full] : matched) {
    const internal::VarId var = program.params.vars[i];
    const std::string_view reason = internal::ReasonToLeaveOut(params[i], reached[var]);
    if (in_full || reason.empty()) {
      chosen.emplace_back(&program, var);
    } else {
      program.left_out[params[i].name] = reason;
    }
  }
  if (!chosen.empty() || patterns.empty()) return chosen;
  if (matched.empty()) return BadInput("the patterns with ! take back all that the others match");
  return BadInput("the patterns leave nothing to train: scalars, buffers and params that the loss ",
                  "does not depend on must be named in full");
}

std::set<std::string> MatchDeclared(const Graph& graph, const std::string& pattern) {
  std::set<std::string> names;
  for (const auto* declared : {&graph.inputs(), &graph.params(), &graph.states()}) {
    for (const Declaration& var : *declared) {
      const bool constant = declared == &graph.params() && (var.buffer || var.shape.empty());
      if (var.name == pattern || (!constant && var.Matches(pattern))) names.insert(var.name);
    }
  }
  return names;
}

std::string DescribeTraining(const Graph& graph) {
  const internal::Program& program = graph.program();
  std::set<internal::VarId> trained;
  for (const internal::Node& node : program.nodes) {
    if (node.op->info().kind != internal::Kind::kOptimiser || node.inputs.empty()) continue;
    trained.insert(node.inputs.begin() + 1, node.inputs.end());
  }
  if (trained.empty()) return "";
  int64_t elements = 0;
  std::map<std::string_view, std::vector<std::string>> left_out;
  for (int i = 0; const Declaration& param : graph.params()) {
    if (trained.contains(program.params.vars[i++])) {
      int64_t size = 1;
      for (const Dim& dim : param.shape) size *= dim.size;
      elements += size;
    } else if (const auto left = program.left_out.find(param.name);
               left != program.left_out.end()) {
      left_out[left->second].push_back(param.name);
    }
  }
  std::string text =
      absl::StrCat("training ", trained.size(), " of ", graph.params().size(), " params, with ",
                   elements, elements == 1 ? " element" : " elements");
  for (const auto& [reason, names] : left_out) {
    absl::StrAppend(&text, "; left out are ", reason, ": ", internal::Listed(names));
  }
  return text;
}

}  // namespace plait
