#include "plait/graph/session/state_memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

absl::StatusOr<Memory> AllocateZeros(const CompNodes& comp_nodes, Device device, int64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(Memory memory, comp_nodes.Allocate(device, bytes));
  if (!device.is_gpu()) {
    std::memset(memory.get(), 0, bytes);
    return memory;
  }
  constexpr int64_t kMostAtOnce = 16 << 20;
  const std::vector<std::byte> zeros(std::min(bytes, kMostAtOnce));
  for (int64_t at = 0; at < bytes; at += kMostAtOnce) {
    ABSL_RETURN_IF_ERROR(comp_nodes.gpus->Upload(device, zeros.data(), memory.get() + at,
                                                 std::min(bytes - at, kMostAtOnce)));
  }
  return memory;
}

}  // namespace

// All the pieces on a device share one block, which can then have huge pages.
absl::StatusOr<std::shared_ptr<const StateMemory>> StateMemory::Allocate(
    const std::shared_ptr<Engine>& engine, const DimSizes& dims) {
  struct Place {
    Memory* piece;
    Device device;
    int64_t offset;
  };
  const std::vector<Declaration>& states = engine->program().states.declared;
  const Topology& topology = engine->target().topology;
  auto memory = std::make_shared<StateMemory>(
      engine, DimSizes(), std::vector(states.size(), DevicePieces(topology.size())));
  std::vector<Place> places;
  MemoryUsage totals;
  for (int i = 0; i < Count(states); ++i) {
    const std::string where = states[i].name + " (state)";
    ABSL_ASSIGN_OR_RETURN(const Shape shape, Annotate(where, ShapeOf(states[i].shape, dims)));
    ABSL_ASSIGN_OR_RETURN(
        const Distribution distribution,
        Annotate(where, Distribution::Resolve(states[i].placement, engine->mesh(), shape)));
    for (const Dim& dim : states[i].shape) {
      if (const auto size = dims.find(dim.name); size != dims.end()) memory->sizes.insert(*size);
    }
    for (int position = 0; position < topology.size(); ++position) {
      if (!distribution.Includes(position) || !topology.IsLocal(position)) continue;
      const Device device = topology.devices[position];
      const int64_t elements = ElementCount(distribution.BoxAt(engine->mesh(), position).shape);
      if (elements == 0) continue;
      places.push_back({&memory->pieces[i][position], device, totals[device]});
      totals[device] += RoundUp(elements * SizeOf(states[i].dtype), device.alignment());
    }
    // Checking at each turn keeps the totals from overflowing.
    ABSL_RETURN_IF_ERROR(engine->CheckMemory("the states need at least", totals));
  }
  std::map<Device, Memory> blocks;
  for (const auto& [device, bytes] : totals) {
    ABSL_ASSIGN_OR_RETURN(blocks[device], AllocateZeros(engine->comp_nodes(), device, bytes));
  }
  for (const auto& [piece, device, offset] : places) {
    *piece = Memory(blocks[device], blocks[device].get() + offset);
  }
  return memory;
}

}  // namespace plait::internal
