#include "plait/graph/target/target.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "plait/comm/transport/nccl.h"
#include "plait/graph/ir/dims.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/machine.h"

namespace plait::internal {
namespace {

absl::StatusOr<Topology> TopologyOf(const SessionOptions& options, int positions,
                                    const Coordinator& coordinator) {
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
  topology.processes = coordinator.size();
  topology.rank = coordinator.rank();
  if (topology.processes == 1) return topology;

  const int64_t on_cpu = std::ranges::count(topology.devices, Device());
  if (on_cpu > 0 && on_cpu < positions) {
    return BadInput("a mesh that spans processes must be all on CPUs or all on GPUs");
  }
  topology.has_transport = on_cpu == 0 && positions > 1;
  if (topology.has_transport && options.cuda.transport == Transport::kCopy) {
    return BadInput("GPUs in different processes need the transport nccl, not copy");
  }
  return topology;
}

// CPUs and GPUs have other formulas for functions such as exp, and so have generations of GPUs for
// attention. A GPU that is missing is reported when it is opened.
absl::Status CheckReproducible(const Topology& topology) {
  const auto alike = [](const Device& a, const Device& b) {
    if (!a.is_gpu() || !b.is_gpu()) return a.is_gpu() == b.is_gpu();
    const std::array both = {Describe(a), Describe(b)};
    return !both[0].ok() || !both[1].ok() || both[0]->description == both[1]->description;
  };
  const Device& first = topology.devices[0];
  if (!first.is_gpu() && !cpu::HasFusedMultiplyAdd()) {
    return BadInput("a reproducible run needs a processor with AVX2 and fused multiply-add");
  }
  for (const Device& device : std::set(topology.devices.begin(), topology.devices.end())) {
    if (alike(first, device)) continue;
    return BadInput("a reproducible run needs devices of one kind, but ", first.name(), " and ",
                    device.name(), " round differently");
  }
  return absl::OkStatus();
}

absl::Status CheckGpus(const Topology& topology) {
  for (const Device& gpu : topology.Gpus()) ABSL_RETURN_IF_ERROR(Describe(gpu).status());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Target> Target::For(const Program& program, const SessionOptions& options) {
  constexpr int kMaxThreads = 4096;
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  ABSL_RETURN_IF_ERROR(CheckDimNames(program, options.dims));
  const int threads = options.shared_threads ? options.shared_threads->size() : options.threads;
  if (threads < 0 || threads > kMaxThreads) {
    return BadInput("cannot use ", threads, " threads (valid: 1 to ", kMaxThreads, ")");
  }
  if (options.max_memory < 0) return BadInput("max_memory cannot be ", options.max_memory);
  if (options.cache_bytes.value_or(0) < 0) return BadInput("cache_bytes cannot be negative");
  if (options.precision && !IsHalf(*options.precision)) {
    return BadInput("precision cannot be ", *options.precision, " (valid: bf16, f16)");
  }
  ABSL_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create(program.mesh));
  const std::shared_ptr<Coordinator> coordinator = Coordinator::For(options.processes);
  ABSL_ASSIGN_OR_RETURN(Topology topology, TopologyOf(options, mesh.size(), *coordinator));
  if (options.reproducible) ABSL_RETURN_IF_ERROR(CheckReproducible(topology));
  const int fair_share = std::max(DefaultThreads() / coordinator->sharing_cores(), 1);
  return Target{std::move(mesh),
                std::move(topology),
                threads > 0 ? threads : fair_share,
                {.fuse = options.fuse,
                 .join_kernels = options.fuse && options.join_kernels,
                 .precision = options.precision},
                options.max_memory};
}

absl::StatusOr<Program> Configure(Program program, const SessionOptions& options) {
  if (options.micro_batch < 0) return BadInput("micro_batch cannot be ", options.micro_batch);
  program.micro_batch = options.micro_batch;
  program.reproducible = options.reproducible;
  if (!options.fully_shard) return program;
  return FullyShard(std::move(program));
}

absl::StatusOr<std::string> ShareNcclId([[maybe_unused]] const Topology& topology,
                                        [[maybe_unused]] Coordinator& coordinator) {
  if constexpr (kBuiltWithCuda) {
    if (topology.processes > 1 && topology.has_transport) {
      const absl::Status usable = CheckGpus(topology);
      ABSL_ASSIGN_OR_RETURN(
          const std::vector<std::string> ids,
          coordinator.Gather("joining NCCL", usable.ok() ? NcclUniqueId(topology.rank) : usable));
      return ids[0];
    }
  }
  return "";
}

absl::StatusOr<CompNodes> OpenCompNodes(Topology topology,
                                        [[maybe_unused]] const SessionOptions& options,
                                        [[maybe_unused]] const std::string& unique_id) {
  const std::vector<Device> gpus = topology.Gpus();
  ABSL_RETURN_IF_ERROR(CheckGpus(topology));
  CompNodes comp_nodes{std::move(topology)};
  if constexpr (kBuiltWithCuda) {
    if (gpus.empty()) return comp_nodes;
    bool& has_transport = comp_nodes.topology.has_transport;
    std::shared_ptr<GpuTransport> transport;
    if (!unique_id.empty()) {
      ABSL_ASSIGN_OR_RETURN(transport, JoinNccl(comp_nodes.topology, unique_id));
    } else if (has_transport ||
               (options.cuda.transport == Transport::kAuto && !Gpus::ArePeers(gpus))) {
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
