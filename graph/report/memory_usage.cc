#include "plait/graph/report/memory_usage.h"

#include <limits>
#include <set>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/params/prepacked_weights.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

void Grow(int64_t& total, int64_t bytes) {
  if (__builtin_add_overflow(total, bytes, &total)) total = std::numeric_limits<int64_t>::max();
}

// If the pieces are `shared`, equal ones on one device count once.
MemoryUsage OfPieces(DType dtype, const Distribution& sharding, const Mesh& mesh,
                     const Topology& topology, bool shared = true) {
  MemoryUsage usage;
  std::set<std::pair<Device, Box>> seen;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!sharding.Includes(position) || !topology.IsLocal(position)) continue;
    const Device device = topology.devices[position];
    const Box box = sharding.BoxAt(mesh, position);
    if (!shared || seen.emplace(device, box).second) {
      Grow(usage[device], ElementCount(box.shape) * SizeOf(dtype));
    }
  }
  return usage;
}

MemoryUsage Arenas(const Plan& plan) {
  MemoryUsage usage;
  for (int i = 0; i < plan.topology.size(); ++i) {
    Grow(usage[plan.topology.devices[i]], plan.arena_bytes[i]);
  }
  return usage;
}

// Of several processes, each reads only its pieces of an input. Otherwise the whole tensor counts.
MemoryUsage OnHost(const Port& port, const HostCopies& copies, const Topology& topology,
                   bool whole_counts) {
  MemoryUsage usage = copies.plan == nullptr ? MemoryUsage() : Arenas(*copies.plan);
  const int64_t whole_bytes = ElementCount(port.distribution.shape()) * SizeOf(port.dtype);
  if (whole_counts) Grow(usage[Device()], whole_bytes);
  std::set<int> slots;
  for (int position = 0; position < topology.size(); ++position) {
    const HostCopies::Piece& piece = copies.pieces[position];
    if (piece.slot == kNone || !slots.insert(piece.slot).second) continue;
    if (!piece.offset || !whole_counts) Grow(usage[topology.devices[position]], piece.bytes);
  }
  return usage;
}

void Grow(MemoryUsage& total, const MemoryUsage& part) {
  for (const auto& [device, bytes] : part) Grow(total[device], bytes);
}

std::vector<Port> GradientsOfParams(const Program& program) {
  const std::vector<int> reads = program.CountReads(program.Results());
  std::vector<Port> gradients;
  for (const Node& node : program.nodes) {
    if (AsGradientSum(node) == nullptr || !node.IsComputed(reads)) continue;
    const VarNode& sum = program.vars[node.outputs[0]];
    if (program.params.Has(node.inputs[0])) gradients.push_back({"", sum.dtype, sum.distribution});
  }
  return gradients;
}

}  // namespace

MemoryUsage MemoryUsageOf(const Scheduled& scheduled, const Mesh& mesh) {
  const auto& [plan, ports] = scheduled;
  const Topology& topology = plan.topology;
  MemoryUsage total = Arenas(plan);
  for (const Plan::Constant& constant : plan.constants) {
    Grow(total[topology.devices[constant.comp_node]], constant.value.layout().bytes());
  }
  Grow(total[Device()], PrepackedWeights::Bytes(plan));
  for (const auto* group : {&ports.params, &ports.updates, &ports.inputs, &ports.outputs}) {
    const bool whole_counts = group != &ports.inputs || topology.processes == 1;
    for (const Port& port : *group) {
      Grow(total, port.host ? OnHost(port, *port.host, topology, whole_counts)
                            : OfPieces(port.dtype, port.distribution, mesh, topology));
    }
  }
  for (const Port& port : ports.states) {
    Grow(total, OfPieces(port.dtype, port.distribution, mesh, topology, /*shared=*/false));
  }
  return total;
}

std::vector<PlanReport::Position> MemoryUsageByPosition(const Program& program,
                                                        const Scheduled& scheduled,
                                                        const Mesh& mesh) {
  using Position = PlanReport::Position;
  const Plan& plan = scheduled.plan;
  std::vector<Position> positions(mesh.size());
  for (int i = 0; i < mesh.size(); ++i) {
    positions[i] = {plan.topology.devices[i].name(), plan.arena_bytes[i]};
  }
  for (const Plan::Constant& constant : plan.constants) {
    Grow(positions[constant.comp_node].param_bytes, constant.value.layout().bytes());
  }
  const auto add = [&](const std::vector<Port>& ports, int64_t Position::* bytes) {
    for (const Port& port : ports) {
      const Distribution& sharding = port.distribution;
      for (int i = 0; i < mesh.size(); ++i) {
        if (!sharding.Includes(i)) continue;
        Grow(positions[i].*bytes,
             ElementCount(sharding.BoxAt(mesh, i).shape) * SizeOf(sharding.StorageOf(port.dtype)));
      }
    }
  };
  add(scheduled.ports.params, &Position::param_bytes);
  add(scheduled.ports.updates, &Position::param_bytes);
  add(scheduled.ports.states, &Position::param_bytes);
  add(scheduled.ports.inputs, &Position::input_bytes);
  add(scheduled.ports.outputs, &Position::output_bytes);
  add(GradientsOfParams(program), &Position::gradient_bytes);
  return positions;
}

absl::StatusOr<MemoryUsage> MemoryUsageOfParams(const Program& program, const Target& target) {
  MemoryUsage total;
  for (const Declaration& param : program.params.declared) {
    ABSL_ASSIGN_OR_RETURN(
        const Distribution sharding,
        Annotate(param.name + " (param)",
                 Distribution::Resolve(param.placement, target.mesh, *ShapeOf(param.shape, {}))));
    Grow(total, OfPieces(param.dtype, sharding, target.mesh, target.topology));
  }
  return total;
}

int64_t Total(const MemoryUsage& usage) {
  int64_t total = 0;
  for (const auto& [device, bytes] : usage) Grow(total, bytes);
  return total;
}

}  // namespace plait::internal
