#include "plait/graph/schedule/schedule.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/schedule/update_check.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Returns twice a comp node's fair share of the threads, so that the threads of comp nodes that are
// idle or ahead can help. It is no more, since each member of a team needs scratch memory.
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
        topology_(topology),
        threads_(threads),
        plan_(topology, TeamSize(threads, topology), program.reproducible),
        values_(program.vars.size()),
        from_gradient_(program.vars.size()) {}

  absl::StatusOr<Scheduled> Run(const IoLayouts& layouts, Optimisations optimisations) && {
    const std::set<VarId> losses = UncheckedLosses();
    std::vector<VarId> kept = program_.Results();
    kept.insert(kept.end(), losses.begin(), losses.end());
    for (const Program::Update& update : program_.updates) {
      if (NeedsCheck(update)) kept.push_back(program_.params.vars[update.param]);
    }
    reads_left_ = program_.CountReads(kept);
    Ports ports;
    for (const VarId var : program_.inputs.vars) {
      const std::string& name = program_.vars[var].name;
      const auto found = layouts.inputs.find(name);
      const IoLayout layout = found == layouts.inputs.end() ? IoLayout() : found->second;
      ABSL_ASSIGN_OR_RETURN(ports.inputs.emplace_back(),
                            Annotate(name + " (input)", Input(var, layout)));
    }
    for (const VarId var : program_.params.vars) {
      ABSL_ASSIGN_OR_RETURN(const Pieces held, EmitInput(plan_, mesh_, {}, Declare(var), true));
      ports.params.push_back(PortOf(program_.vars[var].name, held));
    }
    for (const VarId var : program_.states.vars) ports.states.push_back(State(var));
    if (optimisations.spend_memory) MarkWeights();
    ABSL_RETURN_IF_ERROR(LowerNodes(optimisations.spend_memory));
    for (const auto& [name, var] : program_.outputs) {
      const IoLayout layout = layouts.outputs ? layouts.outputs->at(name) : IoLayout();
      ABSL_ASSIGN_OR_RETURN(ports.outputs.emplace_back(),
                            Annotate(name + " (output)", Output(name, var, layout)));
    }
    for (const Program::Update& update : program_.updates) {
      if (program_.applies_updates) ports.updates.push_back(Store(update));
    }
    for (const VarId loss : losses) CheckLoss(loss);
    ABSL_ASSIGN_OR_RETURN(Plan plan, FinishPlan(std::move(plan_), optimisations.join_kernels));
    return Scheduled{std::move(plan), std::move(ports)};
  }

 private:
  // The turns of a loop share these for each node.
  struct LoopState {
    int label = kNone;
    std::map<int, Relay::Sums> relays;
  };

  // An optimiser checks its own updates, as it computes them.
  bool NeedsCheck(const Program::Update& update) const {
    return program_.applies_updates && IsFloat(program_.vars[update.var].dtype) &&
           &update - program_.updates.data() < Count(program_.updates) - program_.optimiser_updates;
  }

  // Returns the scalars whose gradients reach an update that no optimiser checks.
  std::set<VarId> UncheckedLosses() const {
    std::vector<VarId> updated;
    for (const Program::Update& update : program_.updates) {
      if (NeedsCheck(update)) updated.push_back(update.var);
    }
    const std::vector<int> reads = program_.CountReads(updated);
    std::set<VarId> losses;
    for (const Node& node : program_.nodes) {
      if (!node.IsComputed(reads)) continue;
      const GradientSum* sum = AsGradientSum(node);
      if (sum != nullptr && sum->role() == GradientSum::Role::kOnes) losses.insert(node.inputs[0]);
    }
    return losses;
  }

  void CheckLoss(VarId loss) {
    plan_.Label(program_.NameOf(loss));
    for (const Operand& piece : values_[loss].at) {
      if (piece.buffer == kNone) continue;
      const int position = plan_.CompNodeOf(piece);
      plan_.Launch(UpdateCheckKernel{.subject = "the loss"},
                   {plan_.Filled(position, piece.dtype(), piece.shape(), 0), piece},
                   {plan_.New(position, DType::kU8, {})});
    }
  }

  Pieces& Declare(VarId id) {
    const VarNode& var = program_.vars[id];
    Pieces& value = values_[id] = {var.dtype, var.distribution, std::vector<Operand>(mesh_.size())};
    if (value.distribution.micro_batch) value.distribution.micro_batch->index = turn_;
    return value;
  }

  absl::StatusOr<Port> Input(VarId var, const IoLayout& layout) {
    const std::string& name = program_.vars[var].name;
    if (!layout.on_host()) plan_.Label(name + " (input)");
    ABSL_ASSIGN_OR_RETURN(const Pieces held,
                          EmitInput(plan_, mesh_, layout, Declare(var), reads_left_[var] > 0));
    Port port = PortOf(name, held);
    if (!layout.on_host()) return port;
    ABSL_ASSIGN_OR_RETURN(port.host, HostCopies::Feed(RequestFor(port, layout, " (input)")));
    return port;
  }

  Port State(VarId var) {
    Pieces& state = Declare(var);
    for (int position = 0; position < mesh_.size(); ++position) {
      if (!state.distribution.Includes(position)) continue;
      state.at[position] =
          plan_.State(position, state.dtype, state.distribution.BoxAt(mesh_, position).shape);
    }
    return PortOf(program_.vars[var].name, state);
  }

  absl::StatusOr<Port> Output(const std::string& name, VarId var, const IoLayout& layout) {
    plan_.Label(name + " (output)");
    ABSL_ASSIGN_OR_RETURN(const Pieces held, EmitOutput(plan_, mesh_, layout, values_[var]));
    Port port = PortOf(name, held);
    if (!layout.on_host()) return port;
    ABSL_ASSIGN_OR_RETURN(port.host, HostCopies::Fetch(RequestFor(port, layout, " (output)")));
    return port;
  }

  // Strides of another rank are those of a tensor that the run will refuse for its shape.
  HostCopies::Request RequestFor(const Port& port, const IoLayout& layout, const char* role) const {
    Layout whole = Layout::Dense(port.dtype, port.distribution.shape());
    if (Count(layout.host_strides) == whole.rank()) whole.strides = layout.host_strides;
    return {port.name + role, whole, port.dtype, port.distribution, mesh_, topology_, threads_};
  }

  Port Store(const Program::Update& update) {
    const std::string& name = program_.params.declared[update.param].name;
    plan_.Label(name + " (update)");
    Pieces value = values_[update.var];
    const MeshAxes sharded = value.distribution.sharded();
    std::set<std::pair<Device, int>> stored;
    for (int position = 0; Operand& piece : value.at) {
      const bool first =
          piece.buffer != kNone && plan_.IsLocal(position) &&
          stored.emplace(topology_.devices[position], mesh_.RankIn(sharded, position)).second;
      piece = first ? plan_.Expose(piece) : Operand();
      if (first && NeedsCheck(update) && piece.layout.size() > 0) {
        // State such as a mask may become infinite, but a step along a gradient has then diverged.
        plan_.Launch(UpdateCheckKernel{.allows_infinity = !from_gradient_[update.var]},
                     {values_[program_.params.vars[update.param]].at[position], piece},
                     {plan_.New(position, DType::kU8, {})});
      }
      ++position;
    }
    return PortOf(name, value);
  }

  void MarkWeights() {
    std::set<VarId> changing;
    for (const Program::Update& update : program_.updates) {
      changing.insert(program_.params.vars[update.param]);
    }
    for (int i = 0; i < Count(program_.params.vars); ++i) {
      if (changing.contains(program_.params.vars[i])) continue;
      const Pieces& param = values_[program_.params.vars[i]];
      const MeshAxes sharded = param.distribution.sharded();
      for (int position = 0; position < mesh_.size(); ++position) {
        if (param.at[position].buffer == kNone || plan_.OnGpu(position) ||
            !plan_.IsLocal(position)) {
          continue;
        }
        plan_.MarkWeight(param.at[position], i * mesh_.size() + mesh_.RankIn(sharded, position));
      }
    }
  }

  absl::Status LowerNodes(bool spend_memory) {
    for (std::span<const Node> left = program_.nodes; !left.empty();) {
      const int loop = left[0].loop;
      const auto end = std::ranges::find_if(left, [&](auto& node) { return node.loop != loop; });
      const std::span body(left.begin(), end);
      left = {end, left.end()};
      std::vector<LoopState> states(body.size());
      turns_ = loop == 0 ? 1 : program_.micro_batches;
      for (turn_ = 0; turn_ < turns_; ++turn_) {
        for (int i = 0; i < Count(body); ++i) {
          Lower(body[i], states[i], spend_memory);
          ABSL_RETURN_IF_ERROR(plan_.status());
        }
      }
    }
    return absl::OkStatus();
  }

  void Lower(const Node& node, LoopState& state, bool spend_memory) {
    Lowering lowering{.plan = plan_,
                      .mesh = mesh_,
                      .spend_memory = spend_memory,
                      .in_place = program_.WritesState(node),
                      .relays = program_.reproducible ? &state.relays : nullptr};
    for (const VarId input : node.inputs) {
      // A var that only lends its distribution may be computed later, or never.
      const bool has_value = reads_left_[input] > 0 && !values_[input].at.empty();
      lowering.inputs.push_back(has_value ? &values_[input] : &Declare(input));
    }
    const bool from_gradient = node.backward || std::ranges::any_of(node.inputs, [&](VarId input) {
                                 return from_gradient_[input];
                               });
    for (const VarId output : node.outputs) {
      from_gradient_[output] = from_gradient;
      lowering.outputs.push_back(&Declare(output));
      lowering.needed.push_back(reads_left_[output] > 0);
    }
    if (!node.IsComputed(reads_left_)) return;
    if (state.label == kNone) state.label = plan_.Label(program_.Label(node));
    plan_.Label(state.label);
    node.op->Lower(lowering);
    lowering.EndRelays();
    if (turn_ + 1 < turns_) return;
    for (int i = 0; const VarId input : node.inputs) {
      if (node.op->info().Reads(i++) && --reads_left_[input] == 0) {
        values_[input].at = std::vector<Operand>();
      }
    }
  }

  Port PortOf(const std::string& name, const Pieces& value) const {
    Port port{name, value.dtype, value.distribution};
    for (const Operand& piece : value.at) {
      port.slots.push_back(piece.buffer == kNone ? kNone : plan_.SlotOf(piece));
    }
    return port;
  }

  const Program& program_;
  const Mesh& mesh_;
  const Topology& topology_;
  const int threads_;
  PlanBuilder plan_;
  std::vector<Pieces> values_;       // Indexed by var.
  std::vector<int> reads_left_;      // Indexed by var.
  std::vector<bool> from_gradient_;  // Indexed by var.
  int turn_ = 0;                     // The nodes are being lowered for this one of `turns_`.
  int turns_ = 1;
};

}  // namespace

absl::StatusOr<Scheduled> Schedule(const Program& program, const Mesh& mesh,
                                   const Topology& topology, int threads, const IoLayouts& layouts,
                                   Optimisations optimisations) {
  // A GPU's product absorbs its bias before it rounds, which it cannot do if its sum is split.
  if (program.reproducible && std::ranges::any_of(topology.devices, &Device::is_gpu)) {
    optimisations.join_kernels = false;
  }
  return Scheduler(program, mesh, topology, threads).Run(layouts, optimisations);
}

}  // namespace plait::internal
