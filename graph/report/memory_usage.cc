#include "plait/graph/report/memory_usage.h"

#include <limits>
#include <set>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/params/prepacked_weights.h"
#include "plait/graph/params/transfer.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

void Grow(int64_t& total, int64_t bytes) {
  if (__builtin_add_overflow(total, bytes, &total)) total = std::numeric_limits<int64_t>::max();
}

// Calls `visit(device, box)` for each position that has a piece.
template <class Visit>
void ForEachPiece(const Distribution& sharding, const Mesh& mesh, const Topology& topology,
                  const Visit& visit) {
  for (int position = 0; position < mesh.size(); ++position) {
    if (sharding.Includes(position) && topology.IsLocal(position)) {
      visit(topology.devices[position], sharding.BoxAt(mesh, position));
    }
  }
}

MemoryUsage DistinctPieces(DType dtype, const Distribution& sharding, const Mesh& mesh,
                           const Topology& topology) {
  MemoryUsage usage;
  std::set<std::pair<Device, Box>> seen;
  ForEachPiece(sharding, mesh, topology, [&](Device device, const Box& box) {
    if (seen.emplace(device, box).second) {
      Grow(usage[device], ElementCount(box.shape) * SizeOf(dtype));
    }
  });
  return usage;
}

void Grow(MemoryUsage& total, const MemoryUsage& part) {
  for (const auto& [device, bytes] : part) Grow(total[device], bytes);
}

}  // namespace

MemoryUsage MemoryUsageOf(const Scheduled& scheduled, const Mesh& mesh) {
  const auto& [plan, ports] = scheduled;
  const Topology& topology = plan.topology;
  MemoryUsage total;
  for (int i = 0; i < topology.size(); ++i) Grow(total[topology.devices[i]], plan.arena_bytes[i]);
  for (const Plan::Constant& constant : plan.constants) {
    Grow(total[topology.devices[constant.comp_node]], constant.value.layout().bytes());
  }
  Grow(total[Device()], PrepackedWeights::Bytes(plan));
  for (const std::vector<Port>* held : {&ports.params, &ports.updates}) {
    for (const Port& port : *held) {
      Grow(total, DistinctPieces(port.dtype, port.distribution, mesh, topology));
    }
  }
  for (const Port& port : ports.inputs) {
    MemoryUsage input = DistinctPieces(port.dtype, port.distribution, mesh, topology);
    if (topology.processes == 1) {
      input[Device()] = ElementCount(port.distribution.shape()) * SizeOf(port.dtype);
    }
    Grow(total, input);
  }
  for (const Port& port : ports.outputs) {
    Grow(total[Device()], OutputBuffers::Bytes(port, mesh));
    const int64_t width = SizeOf(port.distribution.StorageOf(port.dtype));
    ForEachPiece(port.distribution, mesh, topology, [&](Device device, const Box& box) {
      if (device.is_gpu()) Grow(total[device], ElementCount(box.shape) * width);
    });
  }
  return total;
}

std::vector<PlanReport::Position> MemoryUsageByPosition(const Scheduled& scheduled,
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
  add(scheduled.ports.inputs, &Position::input_bytes);
  add(scheduled.ports.outputs, &Position::output_bytes);
  return positions;
}

absl::StatusOr<MemoryUsage> MemoryUsageOfParams(const Program& program, const Target& target) {
  MemoryUsage total;
  for (const Declaration& param : program.params.declared) {
    ABSL_ASSIGN_OR_RETURN(
        const Distribution sharding,
        Annotate(param.name + " (param)",
                 Distribution::Resolve(param.placement, target.mesh, *ShapeOf(param.shape, {}))));
    Grow(total, DistinctPieces(param.dtype, sharding, target.mesh, target.topology));
  }
  return total;
}

int64_t Total(const MemoryUsage& usage) {
  int64_t total = 0;
  for (const auto& [device, bytes] : usage) Grow(total, bytes);
  return total;
}

}  // namespace plait::internal
