#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/match.h"
#include "plait/graph/ir/registry.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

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

}  // namespace

absl::StatusOr<Program> Rewrite(Program program, absl::FunctionRef<Var(const Match&)> rule) {
  // A pattern must not look past one of these vars, or the var would lose its gradient.
  std::vector<bool> differentiated(program.vars.size());
  for (const Node& node : program.nodes) {
    if (const Grad* grad = AsGrad(node)) {
      for (const VarId var : grad->wrt(node)) differentiated[var] = true;
    }
  }
  std::vector<VarId> replacement(program.vars.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  Match::Producers producers(program.vars.size(), kNone);
  std::vector<int> reads = program.CountReads(program.Results());

  for (Node& node : std::exchange(program.nodes, {})) {
    for (VarId& input : node.inputs) input = replacement[input];
    const VarId output = node.outputs[0];
    const int index = producers[output] = Count(program.nodes);
    program.nodes.push_back(node);
    if (const Var better = rule(Match(program, producers, reads, output))) {
      const auto purpose = node.purpose != nullptr
                               ? node.purpose
                               : std::make_shared<const std::string>(program.Label(node));
      replacement[output] = better.id();
      program.vars[better.id()].name = program.vars[output].name;
      producers.resize(program.vars.size(), kNone);
      reads.resize(program.vars.size(), 1);
      reads[better.id()] += reads[output] - 1;
      for (int made = index + 1; made < Count(program.nodes); ++made) {
        Node& added = program.nodes[made];
        producers[added.outputs[0]] = made;
        added.where = node.where;
        if (program.vars[added.outputs[0]].name.empty()) added.purpose = purpose;
      }
    }
    if (differentiated[output]) producers[replacement[output]] = kNone;
  }
  program.Redirect(replacement);
  ABSL_RETURN_IF_ERROR(program.status);
  return program;
}

absl::StatusOr<Program> FusePatterns(Program program) {
  // Fused operators have no second derivatives, but their decompositions do.
  if (DifferentiatesTwice(program)) return program;
  return Rewrite(std::move(program), [](const Match& y) {
    for (const Pattern pattern : GetBuiltins().patterns) {
      if (const Var fused = pattern(y)) return fused;
    }
    return Var();
  });
}

absl::StatusOr<Program> Decompose(Program program) {
  return Rewrite(std::move(program), [](const Match& y) { return y.op()->Decompose(y.inputs()); });
}

absl::StatusOr<Program> ExpandOptimisers(Program program) {
  for (const Expansion expand : GetBuiltins().expansions) {
    ABSL_ASSIGN_OR_RETURN(program, expand(std::move(program)));
  }
  return program;
}

}  // namespace plait::internal
