#include <algorithm>
#include <map>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/passes/cuts.h"
#include "plait/graph/passes/forecast.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

class Partitioner {
 public:
  Partitioner(Program& program, const Mesh& mesh) : program_(program), mesh_(mesh) {}

  absl::Status PlaceSources(const Program::Sources& sources) {
    for (int i = 0; i < Count(sources.vars); ++i) {
      VarNode& var = program_.vars[sources.vars[i]];
      if (const auto fed = program_.fed_as.find(sources.vars[i]); fed != program_.fed_as.end()) {
        var.distribution = fed->second;
        continue;
      }
      ABSL_ASSIGN_OR_RETURN(
          var.distribution,
          Annotate(absl::StrCat(var.name, " (", program_.RoleOf(sources), ")"),
                   Distribution::Resolve(sources.declared[i].placement, mesh_, var.shape)));
      PresentSummed(sources.vars[i]);
    }
    return absl::OkStatus();
  }

  absl::Status PlaceFullySharded() {
    for (const auto& [param, placement] : program_.fully_sharded) {
      ABSL_ASSIGN_OR_RETURN(Distribution whole,
                            Distribution::Resolve(placement, mesh_, program_.vars[param].shape));
      Present(param, std::move(whole));
    }
    return absl::OkStatus();
  }

  absl::Status Place(Node node) {
    absl::StatusOr<ShardingChoice> placed = Choose(node);
    if (!placed.ok()) return Annotate(program_.Label(node), placed.status());
    if (program_.micro_batch > 0) SplitLikeBatch(node, placed->outputs[0]);
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (node.op->info().Reads(i)) {
        node.inputs[i] =
            PlacedAs(placed->inputs[i], node.inputs[i], [&] { return program_.Label(node); });
      }
    }
    for (int i = 0; i < Count(node.outputs); ++i) {
      program_.vars[node.outputs[i]].distribution = std::move(placed->outputs[i]);
      PresentSummed(node.outputs[i]);
    }
    program_.nodes.push_back(std::move(node));
    return absl::OkStatus();
  }

  void PlaceUpdates() {
    for (Program::Update& update : program_.updates) {
      const VarNode param = program_.vars[program_.params.vars[update.param]];
      update.var =
          PlacedAs(param.distribution, update.var, [&] { return param.name + " (update)"; });
    }
  }

 private:
  // Makes sharding rules take `var` to have another distribution than it has. Full sharding then
  // changes where params are kept, but not how the work is split.
  void Present(VarId var, Distribution distribution) {
    const VarId stand_in = stand_ins_[var] = program_.NewVar();
    program_.vars[stand_in] = program_.vars[var];
    program_.vars[stand_in].distribution = std::move(distribution);
  }

  // In a reproducible run, no operator works on the terms of a sum.
  void PresentSummed(VarId var) {
    if (!program_.reproducible) return;
    const auto found = stand_ins_.find(var);
    Distribution summed =
        program_.vars[found == stand_ins_.end() ? var : found->second].distribution;
    if (std::exchange(summed.partial, 0) != 0) Present(var, std::move(summed));
  }

  // A position can cut only its own rows into micro-batches. So a constant that is expanded to the
  // batch's size is split as the batch is, which costs nothing.
  void SplitLikeBatch(const Node& node, Distribution& result) const {
    if (node.op->info().kind != Kind::kBroadcast || result.splits.empty() || result.device) return;
    const Batch batch = BatchOf(program_);
    const Shape& from = program_.vars[node.inputs[0]].shape;
    if (batch.rows < 2 || (from.size() == result.splits.size() && from[0] != 1)) return;
    const Split& rows = program_.vars[batch.inputs[0]].distribution.splits[0];
    if (result.splits[0] == Split::Whole(batch.rows) &&
        ((result.sharded() | result.partial) & rows.over) == 0) {
      result.splits[0] = rows;
    }
  }

  absl::StatusOr<ShardingChoice> Choose(const Node& node) {
    const auto ask = [&](std::span<const VarId> inputs) {
      return node.op->Place({mesh_, *node.op, VarNodes(program_, inputs),
                             VarNodes(program_, node.outputs), nullptr, program_.reproducible});
    };
    if (stand_ins_.empty()) return ask(node.inputs);
    std::vector<VarId> presented = node.inputs;
    for (int i = 0; i < Count(presented); ++i) {
      const auto found = stand_ins_.find(presented[i]);
      if (found != stand_ins_.end() && node.op->info().Reads(i)) presented[i] = found->second;
    }
    ABSL_ASSIGN_OR_RETURN(ShardingChoice placed, ask(presented));
    if (node.inputs.empty() || !program_.fully_sharded.contains(node.inputs[0])) return placed;

    // Each term of a gradient is scattered by itself, so that none waits whole for the others.
    if (AsGradientSum(node) != nullptr) std::ranges::fill(placed.inputs, placed.outputs[0]);
    // If the rows that are looked up are smaller than their table, they move and the table stays.
    const auto size = [&](VarId var) { return ElementCount(program_.vars[var].shape); };
    if (node.op->info().kind != Kind::kGather || size(node.outputs[0]) >= size(node.inputs[0])) {
      return placed;
    }
    Present(node.outputs[0], std::move(placed.outputs[0]));
    presented[0] = node.inputs[0];
    return ask(presented);
  }

  // Returns a var with the value of `var` and the wanted distribution. If there is none yet, it is
  // made from the copy that is cheapest to move.
  VarId PlacedAs(const Distribution& wanted, VarId var, absl::FunctionRef<std::string()> reader) {
    const auto sharding = [&](VarId id) -> const Distribution& {
      return program_.vars[id].distribution;
    };
    if (sharding(var) == wanted) return var;
    std::vector<VarId>& copies = copies_.try_emplace(var, 1, var).first->second;
    if (const auto found = std::ranges::find(copies, wanted, sharding); found != copies.end()) {
      return *found;
    }
    const VarId source = std::ranges::min(
        copies, {}, [&](VarId id) { return MovedElements(mesh_, sharding(id), wanted); });

    const VarId copy = copies.emplace_back(program_.NewVar());
    program_.vars[copy] = {
        {program_.vars[var]}, program_.NameOf(var) + std::string(copies.size() - 1, '\''), wanted};
    program_.nodes.push_back({.op = reshard_,
                              .inputs = {source},
                              .outputs = {copy},
                              .purpose = std::make_shared<const std::string>(absl::StrCat(
                                  "moving ", program_.NameOf(var), " for ", reader()))});
    return copy;
  }

  Program& program_;
  const Mesh& mesh_;
  const std::shared_ptr<const Operator> reshard_ = std::make_shared<Reshard>();
  std::map<VarId, std::vector<VarId>> copies_;
  std::map<VarId, VarId> stand_ins_;
};

}  // namespace

absl::StatusOr<Program> Partition(Program program, const Mesh& mesh) {
  Partitioner partitioner(program, mesh);
  for (const Program::Sources* sources : program.AllSources()) {
    ABSL_RETURN_IF_ERROR(partitioner.PlaceSources(*sources));
  }
  ABSL_RETURN_IF_ERROR(partitioner.PlaceFullySharded());
  Forecast forecast(program, mesh);
  std::vector<Node> unplaced = std::exchange(program.nodes, {});
  program.nodes.reserve(unplaced.size());
  for (Node& node : unplaced) {
    const int first_new = Count(program.nodes);
    ABSL_RETURN_IF_ERROR(partitioner.Place(std::move(node)));
    ABSL_RETURN_IF_ERROR(forecast.Add(std::span(program.nodes).subspan(first_new)));
  }
  if (program.applies_updates) partitioner.PlaceUpdates();
  return program;
}

}  // namespace plait::internal
