#include "plait/graph/session/target.h"

#include <algorithm>
#include <utility>

#include "plait/comm/nccl.h"
#include "plait/graph/dims.h"
#include "plait/graph/passes/passes.h"
#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

absl::StatusOr<Topology> TopologyOf(const SessionOptions& options, int positions) {
  const std::vector<std::string>& names = options.devices;
  if (Count(names) > positions) {
    return BadInput(names.size(), " devices are named, but the mesh has only ", positions,
                    " positions");
  }
  Topology topology{std::vector<Device>(positions)};
  for (int position = 0; position < positions && !names.empty(); ++position) {
    Device& device = topology.devices[position];
    ABSL_ASSIGN_OR_RETURN(device, Device::Parse(names[position % names.size()]));
    if (!kBuiltWithCuda) ABSL_RETURN_IF_ERROR(Describe(device).status());
  }
  topology.has_transport = options.cuda.transport == Transport::kNccl && topology.Gpus().size() > 1;
  return topology;
}

}  // namespace

absl::StatusOr<Target> Target::For(const Program& program, const SessionOptions& options) {
  constexpr int kMaxThreads = 4096;
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  ABSL_RETURN_IF_ERROR(CheckDimNames(program, options.dims));
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return BadInput("cannot use ", options.threads, " threads (valid: 1 to ", kMaxThreads, ")");
  }
  if (options.max_memory < 0) return BadInput("max_memory cannot be ", options.max_memory);
  if (options.cache_bytes.value_or(0) < 0) return BadInput("cache_bytes cannot be negative");
  ABSL_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create(program.mesh));
  ABSL_ASSIGN_OR_RETURN(Topology topology, TopologyOf(options, mesh.size()));
  return Target{std::move(mesh),
                std::move(topology),
                options.threads > 0 ? options.threads : DefaultThreads(),
                {.fuse = options.fuse}};
}

absl::StatusOr<CompNodes> OpenCompNodes(Topology topology, const SessionOptions& options) {
  const std::vector<Device> gpus = topology.Gpus();
  for (const Device& gpu : gpus) ABSL_RETURN_IF_ERROR(Describe(gpu).status());
  CompNodes comp_nodes{std::move(topology)};
  if constexpr (kBuiltWithCuda) {
    if (gpus.empty()) return comp_nodes;
    bool& has_transport = comp_nodes.topology.has_transport;
    std::shared_ptr<GpuTransport> transport;
    if (has_transport || (options.cuda.transport == Transport::kAuto && !Gpus::ArePeers(gpus))) {
      absl::StatusOr<std::shared_ptr<GpuTransport>> nccl = OpenNccl(gpus);
      if (has_transport) ABSL_RETURN_IF_ERROR(nccl.status());
      has_transport = nccl.ok();
      if (nccl.ok()) {
        transport = *std::move(nccl);
      } else if (options.log) {
        options.log(
            LogLevel::kWarning,
            absl::StrCat("copies between the GPUs go through the host: ", nccl.status().message()));
      }
    }
    ABSL_ASSIGN_OR_RETURN(comp_nodes.gpus,
                          Gpus::Open(comp_nodes.topology, options.cuda, std::move(transport)));
  }
  return comp_nodes;
}

}  // namespace plait::internal
