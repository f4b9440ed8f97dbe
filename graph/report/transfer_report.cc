#include "plait/graph/report/transfer_report.h"

#include <algorithm>

#include "plait/graph/ir/core_operators.h"

namespace plait::internal {
namespace {

// Finds which nodes a run computes, and which nodes read each var.
struct Demand {
  explicit Demand(const Program& program) : reader(program.vars.size()) {
    const std::vector<int> reads = program.CountReads(program.Results());
    for (const Node& node : program.nodes) {
      if (!node.IsComputed(reads)) continue;
      computed.push_back(&node);
      for (int i = 0; i < Count(node.inputs) && !IsReshard(node); ++i) {
        const Node*& first = reader[node.inputs[i]];
        if (first == nullptr && node.op->info().Reads(i)) first = &node;
      }
    }
  }

  std::vector<const Node*> computed;
  std::vector<const Node*> reader;  // It has each var's first reader that is not a reshard.
};

// Fills in what the node redistributes, if the passes made it for that.
void NameRedistribution(const Program& program, const Mesh& mesh, const Demand& demand,
                        const Node& node, PlanReport::Move& move) {
  const Distribution& to = program.vars[node.outputs[0]].distribution;
  VarId from = node.inputs.empty() ? kNone : node.inputs[0];
  if (IsReshard(node)) {
    move.var = program.NameOf(from);
    if (const Node* reader = demand.reader[node.outputs[0]]) move.node = program.Label(*reader);
  } else if (AsGradientSum(node) != nullptr) {
    const auto placed_otherwise = [&](VarId term) { return program.vars[term].distribution != to; };
    const auto term = std::find_if(node.inputs.begin() + 1, node.inputs.end(), placed_otherwise);
    if (term == node.inputs.end()) return;
    move.var = "the gradient of " + program.NameOf(from);
    from = *term;
  } else {
    return;
  }
  move.from = program.vars[from].distribution.Describe(mesh);
  move.to = to.Describe(mesh);
}

}  // namespace

std::vector<PlanReport::Move> TransferReport(const Program& program, const Plan& plan,
                                             const Mesh& mesh) {
  std::vector<int64_t> bytes(plan.labels.size());
  for (const Instruction& instruction : plan.instructions) {
    if (instruction.does_work()) bytes[instruction.label] += plan.MovedBytes(instruction);
  }
  // Each node that is computed has a label, in order, between those of inputs and outputs.
  const Demand demand(program);
  auto next = demand.computed.begin();
  std::vector<PlanReport::Move> moves;
  for (size_t label = 0; label < bytes.size(); ++label) {
    PlanReport::Move move{plan.labels[label], bytes[label]};
    if (next != demand.computed.end() && program.Label(**next) == move.node) {
      NameRedistribution(program, mesh, demand, **next++, move);
    }
    if (move.bytes > 0 || !move.var.empty()) moves.push_back(std::move(move));
  }
  return moves;
}

}  // namespace plait::internal
