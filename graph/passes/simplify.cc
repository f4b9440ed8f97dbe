#include <algorithm>
#include <numeric>
#include <tuple>
#include <unordered_map>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

void DropDead(Program& program) {
  const std::vector<bool> live = program.LiveVars();
  std::erase_if(program.nodes, [&](const Node& node) {
    return std::ranges::none_of(node.outputs, [&](VarId var) { return live[var]; });
  });
}

void MergeRepeated(Program& program) {
  std::vector<VarId> replacement(program.vars.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  std::unordered_map<std::string, int> seen;
  std::vector<Node> nodes = std::exchange(program.nodes, {});
  seen.reserve(nodes.size());
  program.nodes.reserve(nodes.size());
  // The shape tells apart empty literals, whose text does not give it.
  const auto details = [&](const Node& node) {
    return FormatAttributes(*node.op) + ToString(program.vars[node.outputs[0]].shape);
  };
  for (Node& node : nodes) {
    for (VarId& input : node.inputs) input = replacement[input];
    // Formatting attributes is slow, so it waits until two nodes agree on all else.
    std::string key = absl::StrCat(node.op->info().name, " ", absl::StrJoin(node.inputs, " "));
    auto [first, added] = seen.try_emplace(key, Count(program.nodes));
    if (!added) {
      if (const int earlier = std::exchange(first->second, kNone); earlier != kNone) {
        seen.emplace(key + details(program.nodes[earlier]), earlier);
      }
      std::tie(first, added) = seen.try_emplace(key + details(node), Count(program.nodes));
    }
    if (added) {
      program.nodes.push_back(std::move(node));
      continue;
    }
    for (int i = 0; i < Count(node.outputs); ++i) {
      replacement[node.outputs[i]] = program.nodes[first->second].outputs[i];
    }
  }
  program.Redirect(replacement);
}

}  // namespace

Program Simplify(Program program) {
  DropDead(program);
  MergeRepeated(program);
  return program;
}

}  // namespace plait::internal
