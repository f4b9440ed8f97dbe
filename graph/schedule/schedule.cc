#include "plait/graph/schedule/schedule.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/schedule/update_check.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/passes/finish.h"

namespace plait::internal {
namespace {

// Twice a comp node's fair share of the threads, so that those whose comp nodes are idle or ahead
// can help it. No more, since each member of a team needs scratch memory.
int TeamSize(int threads, const Topology& topology) {
  const auto first = topology.devices.begin();
  const int64_t comp_nodes =
      std::max<int64_t>(std::count(first + topology.FirstOf(topology.rank),
                                   first + topology.FirstOf(topology.rank + 1), Device()),
                        1);
  return std::min(threads, 2 * static_cast<int>(CeilDiv(threads, comp_nodes)));
}

class Scheduler {
 public:
  Scheduler(const Program& program, const Mesh& mesh, const Topology& topology, int threads)
      : program_(program),
        mesh_(mesh),
        devices_(topology.devices),
        plan_(topology, TeamSize(threads, topology)),
        values_(program.vars.size()),
        reads_left_(program.vars.size()),
        from_gradient_(program.vars.size()) {}

  absl::StatusOr<Scheduled> Run(const Attachments& attachments, Optimisations optimisations) && {
    CountReads();
    Ports ports;
    ABSL_ASSIGN_OR_RETURN(ports.inputs, Feed(program_.inputs, attachments.inputs));
    ABSL_ASSIGN_OR_RETURN(ports.params, Feed(program_.params, {}));
    if (optimisations.pack_weights) MarkWeights();
    for (const Node& node : program_.nodes) {
      Lower(node);
      ABSL_RETURN_IF_ERROR(plan_.status());
    }
    for (const auto& [name, var] : program_.outputs) {
      const Attachment attachment =
          attachments.outputs ? attachments.outputs->at(name) : Attachment();
      plan_.Label(name + " (output)");
      ABSL_ASSIGN_OR_RETURN(
          const Pieces held,
          Annotate(name + " (output)", AttachOutput(plan_, mesh_, attachment, values_[var])));
      ports.outputs.push_back(PortOf(name, held, attachment));
    }
    for (const Program::Update& update : program_.updates) {
      if (program_.applies_updates) ports.updates.push_back(Store(update));
    }
    ABSL_ASSIGN_OR_RETURN(Plan plan, FinishPlan(std::move(plan_), optimisations.join_kernels));
    return Scheduled{std::move(plan), std::move(ports)};
  }

 private:
  // A node may be alive only to lend its distribution to a gradient. Then it is not computed.
  bool Needed(const Node& node) const {
    return std::ranges::any_of(node.outputs, [&](VarId var) { return reads_left_[var] > 0; });
  }

  static auto ReadInputs(const Node& node) {
    return std::views::iota(0, Count(node.inputs)) |
           std::views::filter([&](int i) { return node.op->UseOf(i) != Operator::Use::kLike; });
  }

  // An optimiser checks its own updates, as it computes them.
  bool NeedsCheck(const Program::Update& update) const {
    return program_.applies_updates && IsFloat(program_.vars[update.var].dtype) &&
           &update - program_.updates.data() < Count(program_.updates) - program_.optimiser_updates;
  }

  void CountReads() {
    for (const VarId var : program_.Results()) ++reads_left_[var];
    for (const Program::Update& update : program_.updates) {
      if (NeedsCheck(update)) ++reads_left_[program_.params.vars[update.param]];
    }
    for (const Node& node : std::views::reverse(program_.nodes)) {
      if (!Needed(node)) continue;
      for (const int i : ReadInputs(node)) ++reads_left_[node.inputs[i]];
    }
  }

  Pieces& Declare(VarId id) {
    const VarNode& var = program_.vars[id];
    return values_[id] = {var.dtype, var.distribution, std::vector<Operand>(mesh_.size())};
  }

  absl::StatusOr<std::vector<Port>> Feed(const Program::Sources& sources,
                                         const Attachments::ByName& attached) {
    std::vector<Port> ports;
    for (const VarId var : sources.vars) {
      const std::string& name = program_.vars[var].name;
      const Attachment attachment = attached.contains(name) ? attached.at(name) : Attachment();
      if (attachment.in_plan()) plan_.Label(name + " (input)");
      absl::StatusOr<Pieces> held =
          AttachInput(plan_, mesh_, attachment, Declare(var), reads_left_[var] > 0);
      if (!held.ok()) return Annotate(name + " (input)", held.status());
      ports.push_back(PortOf(name, *held, attachment));
    }
    return ports;
  }

  Port Store(const Program::Update& update) {
    const std::string& name = program_.params.declared[update.param].name;
    plan_.Label(name + " (update)");
    Pieces value = values_[update.var];
    const MeshAxes sharded = value.distribution.sharded();
    std::set<std::pair<Device, int>> stored;
    for (int position = 0; Operand& piece : value.at) {
      const bool first = piece.buffer != kNone && plan_.IsLocal(position) &&
                         stored.emplace(devices_[position], mesh_.RankIn(sharded, position)).second;
      piece = first ? plan_.Expose(piece) : Operand();
      if (first && NeedsCheck(update) && piece.layout.size() > 0) {
        // State such as a mask may become infinite, but a step along a gradient has then diverged.
        plan_.Launch(UpdateCheckKernel{.allows_infinity = !from_gradient_[update.var]},
                     {values_[program_.params.vars[update.param]].at[position], piece},
                     {plan_.New(position, DType::kU8, {})});
      }
      ++position;
    }
    return PortOf(name, value, {});
  }

  void MarkWeights() {
    std::set<VarId> changing;
    for (const Program::Update& update : program_.updates) {
      changing.insert(program_.params.vars[update.param]);
    }
    int first_id = 0;
    for (const VarId var : program_.params.vars) {
      if (changing.contains(var)) continue;
      const Pieces& param = values_[var];
      const MeshAxes sharded = param.distribution.sharded();
      for (int position = 0; position < mesh_.size(); ++position) {
        if (param.at[position].buffer == kNone || plan_.OnGpu(position) ||
            !plan_.IsLocal(position)) {
          continue;
        }
        plan_.MarkWeight(param.at[position], first_id + mesh_.RankIn(sharded, position));
      }
      first_id += mesh_.SizeOf(sharded);
    }
  }

  void Lower(const Node& node) {
    Lowering lowering{plan_, mesh_};
    for (const VarId input : node.inputs) lowering.inputs.push_back(&values_[input]);
    const bool from_gradient = node.backward || std::ranges::any_of(node.inputs, [&](VarId input) {
                                 return from_gradient_[input];
                               });
    for (const VarId output : node.outputs) {
      from_gradient_[output] = from_gradient;
      lowering.outputs.push_back(&Declare(output));
      lowering.needed.push_back(reads_left_[output] > 0);
    }
    if (!Needed(node)) return;
    plan_.Label(program_.Label(node));
    node.op->Lower(lowering);
    for (const int i : ReadInputs(node)) {
      if (--reads_left_[node.inputs[i]] == 0) values_[node.inputs[i]].at = std::vector<Operand>();
    }
  }

  Port PortOf(const std::string& name, const Pieces& value, const Attachment& attachment) const {
    Port port{name, value.dtype, value.distribution, attachment.in_plan()};
    for (const Operand& piece : value.at) {
      port.slots.push_back(piece.buffer == kNone ? kNone : plan_.SlotOf(piece));
    }
    return port;
  }

  const Program& program_;
  const Mesh& mesh_;
  const std::vector<Device>& devices_;
  PlanBuilder plan_;
  std::vector<Pieces> values_;       // By var.
  std::vector<int> reads_left_;      // By var.
  std::vector<bool> from_gradient_;  // By var.
};

}  // namespace

absl::StatusOr<Scheduled> Schedule(const Program& program, const Mesh& mesh,
                                   const Topology& topology, int threads,
                                   const Attachments& attachments, Optimisations optimisations) {
  return Scheduler(program, mesh, topology, threads).Run(attachments, optimisations);
}

}  // namespace plait::internal
