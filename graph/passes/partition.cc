#include <algorithm>
#include <map>
#include <utility>

#include "plait/graph/ir/core_operators.h"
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
    }
    return absl::OkStatus();
  }

  absl::Status Place(Node node) {
    absl::StatusOr<ShardingChoice> placed = node.op->Place(
        {mesh_, *node.op, VarNodes(program_, node.inputs), VarNodes(program_, node.outputs)});
    if (!placed.ok()) return Annotate(program_.Label(node), placed.status());
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (node.op->info().Reads(i)) {
        node.inputs[i] =
            PlacedAs(placed->inputs[i], node.inputs[i], [&] { return program_.Label(node); });
      }
    }
    for (int i = 0; i < Count(node.outputs); ++i) {
      program_.vars[node.outputs[i]].distribution = std::move(placed->outputs[i]);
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
};

}  // namespace

absl::StatusOr<Program> Partition(Program program, const Mesh& mesh) {
  Partitioner partitioner(program, mesh);
  for (const Program::Sources* sources : program.AllSources()) {
    ABSL_RETURN_IF_ERROR(partitioner.PlaceSources(*sources));
  }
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
