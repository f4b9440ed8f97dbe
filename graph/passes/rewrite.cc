#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/match.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

const Grad* AsGrad(const Node& node) { return dynamic_cast<const Grad*>(node.op.get()); }

std::vector<Var> InputsOf(Program& program, const Node& node) {
  std::vector<Var> inputs;
  inputs.reserve(node.inputs.size());
  for (const VarId input : node.inputs) inputs.emplace_back(&program, input);
  return inputs;
}

// Fused operators have no second derivatives, but their spelled-out forms do.
bool DifferentiatesTwice(const Program& program) {
  std::vector<bool> from_gradient(program.vars.size());
  for (const Node& node : program.nodes) {
    const Grad* grad = AsGrad(node);
    const bool follows = std::ranges::any_of(grad != nullptr ? grad->of(node) : node.inputs,
                                             [&](VarId var) { return from_gradient[var]; });
    if (grad != nullptr && follows) return true;
    for (const VarId output : node.outputs) from_gradient[output] = follows || grad != nullptr;
  }
  return false;
}

// Goes through the nodes in order. Where `rule(node, output)` builds another var for the first
// output, later nodes read that.
template <class Rule>
absl::StatusOr<Program> Rewrite(Program program, const Rule& rule) {
  // A pattern that reached past such a var would leave it without its gradient.
  std::vector<bool> differentiated(program.vars.size());
  for (const Node& node : program.nodes) {
    if (const Grad* grad = AsGrad(node)) {
      for (const VarId var : grad->wrt(node)) differentiated[var] = true;
    }
  }
  std::vector<VarId> replacement(program.vars.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  Match::Makers makers(program.vars.size(), kNone);

  for (Node& node : std::exchange(program.nodes, {})) {
    for (VarId& input : node.inputs) input = replacement[input];
    const VarId output = node.outputs[0];
    const int index = makers[output] = Count(program.nodes);
    program.nodes.push_back(node);
    if (const Var better = rule(program, node, Match(program, makers, output))) {
      const auto purpose = node.purpose != nullptr
                               ? node.purpose
                               : std::make_shared<const std::string>(program.Label(node));
      replacement[output] = better.id();
      program.vars[better.id()].name = program.vars[output].name;
      makers.resize(program.vars.size(), kNone);
      for (int made = index + 1; made < Count(program.nodes); ++made) {
        Node& added = program.nodes[made];
        makers[added.outputs[0]] = made;
        added.where = node.where;
        if (program.vars[added.outputs[0]].name.empty()) added.purpose = purpose;
      }
    }
    if (differentiated[output]) makers[replacement[output]] = kNone;
  }
  program.Redirect(replacement);
  ABSL_RETURN_IF_ERROR(program.status);
  return program;
}

// For each node with state, by its output: which of its inputs the gradient of the first reaches.
std::map<VarId, std::vector<bool>> ReachedInputs(const Program& program) {
  std::vector<const Node*> makers(program.vars.size());
  std::map<VarId, std::unordered_set<VarId>> ancestors;  // Nodes that share a loss share the walk.
  std::map<VarId, std::vector<bool>> reached;
  for (const Node& node : program.nodes) {
    for (const VarId output : node.outputs) makers[output] = &node;
    if (!node.op->HasState()) continue;
    std::unordered_set<VarId>& seen = ancestors[node.inputs[0]];
    for (std::vector<VarId> pending = {node.inputs[0]}; !pending.empty();) {
      const VarId var = pending.back();
      pending.pop_back();
      if (!seen.insert(var).second || makers[var] == nullptr) continue;
      for (int i = 0; const VarId input : makers[var]->inputs) {
        if (makers[var]->op->UseOf(i++) == Operator::Use::kValue) pending.push_back(input);
      }
    }
    for (const VarId input : node.inputs) reached[node.outputs[0]].push_back(seen.contains(input));
  }
  return reached;
}

}  // namespace

absl::StatusOr<Program> FusePatterns(Program program) {
  if (DifferentiatesTwice(program)) return program;
  return Rewrite(std::move(program),
                 [](Program& /*program*/, const Node& node, const Match& output) {
                   return node.op->FusePatterns(output);
                 });
}

absl::StatusOr<Program> Decompose(Program program) {
  return Rewrite(std::move(program),
                 [](Program& within, const Node& node, const Match& /*output*/) {
                   return node.op->Decompose(InputsOf(within, node));
                 });
}

absl::StatusOr<Program> ExpandOptimisers(Program program) {
  const auto has_state = [](const Node& node) { return node.op->HasState(); };
  if (std::ranges::none_of(program.nodes, has_state)) return program;
  const std::map<VarId, std::vector<bool>> reached = ReachedInputs(program);
  const auto unfold = [&](Program& within, const Node& node, const Match& /*output*/) {
    if (!has_state(node)) return Var();
    const absl::StatusOr<Var> expanded =
        node.op->ExpandOptimisers(InputsOf(within, node), reached.at(node.outputs[0]));
    if (!expanded.ok()) within.status.Update(Annotate(within.Label(node), expanded.status()));
    return expanded.value_or(Var());
  };
  const int own_params = Count(program.params.vars);
  const int own_updates = Count(program.updates);
  ABSL_ASSIGN_OR_RETURN(program, Rewrite(std::move(program), unfold));
  program.optimiser_params = Count(program.params.vars) - own_params;
  program.optimiser_updates = Count(program.updates) - own_updates;
  std::erase_if(program.nodes, has_state);
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  return program;
}

}  // namespace plait::internal
