#include "plait/ops/onnx/translate.h"

#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/program.h"
#include "plait/ops/onnx/doubles.h"
#include "plait/ops/onnx/fractions.h"
#include "plait/ops/onnx/support.h"

namespace plait::internal::onnx {
namespace {

std::string NameOf(const ModelNode& node) {
  const auto named = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return named == node.outputs.end() ? "a node" : *named;
}

bool Varies(const Scope& scope, const std::string& name) {
  if (const auto made = scope.values.find(name); made != scope.values.end()) {
    return made->second.varies();
  }
  const auto missing = scope.missing.find(name);
  return missing != scope.missing.end() && missing->second;
}

void Forget(Scope& scope, const ModelGraph& graph) {
  const auto forget = [&](const std::string& name) {
    scope.values.erase(name);
    scope.missing.erase(name);
    scope.makers.erase(name);
  };
  for (const ModelInput& input : graph.inputs) forget(input.name);
  for (const ModelNode& node : graph.nodes) std::ranges::for_each(node.outputs, forget);
}

// These return whether they found no obstacle. Neither needs the node's inputs.
bool CheckParts(Scope& scope, const ModelNode& node) {
  const Rule* rule = RuleFor(node.op);
  if (rule == nullptr) {
    scope.obstacles.AddOperator(node.op);
    return false;
  }
  const std::vector<std::string> parts = UnsupportedParts(node, *rule);
  for (const std::string& part : parts) scope.obstacles.Add(NameOf(node), node.op, BadInput(part));
  return parts.empty();
}

bool CheckDecisions(Scope& scope, const ModelNode& node) {
  bool decided = true;
  for (int i = 0; i < Count(node.inputs); ++i) {
    const std::optional<std::string_view> role = DecidingInput(node.op, i);
    if (!role || !Varies(scope, node.inputs[i])) continue;
    scope.obstacles.Add(NameOf(node), node.op, DependsOnValues(*role).status);
    decided = false;
  }
  return decided;
}

void MarkMissing(Scope& scope, const ModelNode& node) {
  bool varies = false;
  for (int i = 0; i < Count(node.inputs); ++i) {
    varies = varies || (ReadsElements(node.op, i) && Varies(scope, node.inputs[i]));
  }
  for (const std::string& output : node.outputs) scope.missing[output] = varies;
  scope.missing.erase("");
}

// Notes what can be seen to stand in the way of a node that is not translated.
void Survey(Scope& scope, const ModelNode& node) {
  CheckParts(scope, node);
  CheckDecisions(scope, node);
  MarkMissing(scope, node);
  if (const auto to = node.attributes.find("to");
      node.op == "Cast" && to != node.attributes.end()) {
    scope.obstacles.Attempt(NameOf(node), node.op, [&] {
      const auto* code = std::get_if<int64_t>(&to->second);
      RequireCastable(DTypeOfCode(code != nullptr ? *code : 0), Varies(scope, NameOf(node)));
    });
  }
  for (const ModelGraph& graph : node.subgraphs) {
    for (int i = 0; i < std::min(Count(graph.inputs), Count(node.inputs)); ++i) {
      scope.missing[graph.inputs[i].name] = i > 1 && Varies(scope, node.inputs[i]);
    }
    for (const ModelNode& inner : graph.nodes) Survey(scope, inner);
    if (node.op == "Loop" && !graph.outputs.empty() && Varies(scope, graph.outputs[0])) {
      scope.obstacles.Add(NameOf(node), node.op, DependsOnValues("condition").status);
    }
    Forget(scope, graph);
  }
}

void ApplyRule(Scope& scope, const ModelNode& node) {
  if (node.outputs.empty()) Refuse("it has no output");
  const NodeContext n(scope, node);
  const Rule& rule = *RuleFor(node.op);
  Program& program = scope.graph.program();
  const int first_node = Count(program.nodes);
  const int first_var = Count(program.vars);
  const Values results = WithFractions(
      n, [&](const NodeContext& given) { return WithDoubles(given, rule.translate); });

  for (const Node& added : std::span(program.nodes).subspan(first_node)) {
    std::string& name = program.vars[added.outputs[0]].name;
    if (name.empty()) name = absl::StrCat(NameOf(node), "/", added.op->info().name);
  }
  for (int i = 0; i < Count(node.outputs); ++i) {
    if (!n.wants(i)) continue;
    if (i >= Count(results)) Refuse("output ", i, " is not supported");
    const Value result = results[i].Rounded();
    if (!result.elements() && !result.tensor() && result.has_graph_type() &&
        result.var().id() >= first_var) {
      result.var().Named(node.outputs[i]);
    }
    scope.Define(node.outputs[i], result);
    scope.makers[node.outputs[i]] = &node;
  }
}

}  // namespace

void Translate(Scope& scope, const ModelNode& node) {
  Program& program = scope.graph.program();
  if (!program.status.ok()) throw Blocked();
  const auto is_missing = [&](const std::string& name) { return scope.missing.contains(name); };
  if (!CheckParts(scope, node) || std::ranges::any_of(node.inputs, is_missing)) {
    return Survey(scope, node);
  }
  const int first_node = Count(program.nodes);
  bool undecided = false;
  const bool translated = scope.obstacles.Attempt(NameOf(node), node.op, [&] {
    try {
      ApplyRule(scope, node);
    } catch (const Refusal&) {
      undecided = !CheckDecisions(scope, node);
      if (!undecided) throw;
    }
  });
  if (translated && !undecided) return;
  // A later mistake is found as the first node that has no type.
  const auto untyped = std::ranges::remove_if(
      program.nodes.begin() + first_node, program.nodes.end(),
      [&](const Node& added) { return program.vars[added.outputs[0]].symbolic_shape == nullptr; });
  program.nodes.erase(untyped.begin(), untyped.end());
  (undecided ? Survey : MarkMissing)(scope, node);
}

std::optional<Values> TranslateSubgraph(const NodeContext& n, const ModelGraph& graph,
                                        const Values& inputs) {
  Scope& scope = n.scope;
  if (inputs.size() != graph.inputs.size()) {
    Refuse("its ", graph.attribute, " has ", graph.inputs.size(), " inputs but needs ",
           inputs.size());
  }
  scope.nested_work += 1 + Count(graph.nodes);
  if (scope.nested_work > Program::kMaxNodes) {
    absl::Status& status = n.graph.program().status;
    status.Update(PastLimit("its turns are past the limit of ", Program::kMaxNodes, " nodes"));
    Must(status);
  }
  ++scope.depth;
  const absl::Cleanup leave = [&] {
    Forget(scope, graph);
    --scope.depth;
  };
  for (int i = 0; i < Count(inputs); ++i) scope.Define(graph.inputs[i].name, inputs[i]);
  for (const ModelNode& node : graph.nodes) Translate(scope, node);
  Values outputs;
  for (const std::string& name : graph.outputs) {
    if (scope.missing.contains(name)) return std::nullopt;
    outputs.push_back(scope.Find(name));
  }
  return outputs;
}

}  // namespace plait::internal::onnx
