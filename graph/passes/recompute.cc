#include <algorithm>
#include <ranges>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

// Returns, for each var, whether it is inside some span and is not an end of any span.
std::vector<bool> InnerVars(const Program& program) {
  std::vector<int> producers(program.vars.size(), kNone);
  for (int index = 0; const Node& node : program.nodes) {
    for (const VarId output : node.outputs) producers[output] = index;
    ++index;
  }
  std::vector<bool> inner(program.vars.size());
  // For each var, these hold the last span whose start it depends on, and whose end depends on it.
  std::vector<const Program::Span*> follows(program.vars.size());
  std::vector<const Program::Span*> leads(program.vars.size());
  for (const Program::Span& span : program.recomputed) {
    const auto any_in = [&](const auto& marks, std::span<const VarId> vars) {
      return std::ranges::any_of(vars, [&](VarId var) { return marks[var] == &span; });
    };
    int first = Count(program.nodes);
    int end = 0;
    for (const VarId var : span.from) first = std::min(first, producers[var] + 1);
    for (const VarId var : span.to) end = std::max(end, producers[var] + 1);
    for (const VarId var : span.from) follows[var] = &span;
    for (const VarId var : span.to) leads[var] = &span;
    const auto nodes = std::span(program.nodes).first(end).subspan(std::min(first, end));
    for (const Node& node : nodes) {
      if (!any_in(follows, node.inputs)) continue;
      for (const VarId output : node.outputs) follows[output] = &span;
    }
    for (const Node& node : std::views::reverse(nodes)) {
      if (!any_in(leads, node.outputs) || !any_in(follows, node.inputs)) continue;
      for (const VarId input : node.inputs) leads[input] = &span;
      for (const VarId output : node.outputs) inner[output] = true;
    }
  }
  const auto keep = [&](VarId var) {
    if (producers[var] == kNone) return;
    for (const VarId output : program.nodes[producers[var]].outputs) inner[output] = false;
  };
  for (const Program::Span& span : program.recomputed) {
    std::ranges::for_each(span.from, keep);
    std::ranges::for_each(span.to, keep);
  }
  return inner;
}

class Recomputation {
 public:
  explicit Recomputation(Program& program)
      : program_(program),
        inner_(InnerVars(program)),
        producers_(program.vars.size(), kNone),
        copies_(program.vars.size(), kNone) {}

  void Add(Node node) {
    if (node.backward) {
      ForEachInnerInput(node, [&](VarId& var) { var = CopyOf(var); });
    }
    for (const VarId output : node.outputs) producers_[output] = Count(program_.nodes);
    program_.nodes.push_back(std::move(node));
  }

 private:
  template <class Visit>
  void ForEachInnerInput(Node& node, const Visit& visit) const {
    for (int i = 0; i < Count(node.inputs); ++i) {
      const VarId var = node.inputs[i];
      if (var < Count(inner_) && inner_[var] && node.op->info().Reads(i)) {
        visit(node.inputs[i]);
      }
    }
  }

  // Repeats the nodes that produce `wanted`. They keep their order, so that their kernels are
  // joined as the originals are.
  VarId CopyOf(VarId wanted) {
    std::vector<int> repeated;
    for (std::vector<VarId> pending = {wanted}; !pending.empty();) {
      const VarId var = pending.back();
      pending.pop_back();
      if (copies_[var] != kNone) continue;
      Node& producer = program_.nodes[repeated.emplace_back(producers_[var])];
      for (const VarId output : producer.outputs) {
        copies_[output] = program_.NewVar(program_.NameOf(output) + " again");
        static_cast<TensorType&>(program_.vars.back()) = program_.vars[output];
      }
      ForEachInnerInput(producer, [&](VarId input) { pending.push_back(input); });
    }
    std::ranges::sort(repeated);
    for (const int index : repeated) {
      Node again = program_.nodes[index];
      again.purpose = std::make_shared<const std::string>("recomputing " + program_.Label(again));
      ForEachInnerInput(again, [&](VarId& input) { input = copies_[input]; });
      for (VarId& output : again.outputs) output = copies_[output];
      program_.nodes.push_back(std::move(again));
    }
    return copies_[wanted];
  }

  Program& program_;
  const std::vector<bool> inner_;  // These three are indexed by var.
  std::vector<int> producers_;
  std::vector<VarId> copies_;
};

}  // namespace

Program Recompute(Program program) {
  if (program.recomputed.empty()) return program;
  Recomputation recomputation(program);
  for (Node& node : std::exchange(program.nodes, {})) recomputation.Add(std::move(node));
  return program;
}

}  // namespace plait::internal
