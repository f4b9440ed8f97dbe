#include "plait/comm/process/processes.h"

#include "plait/comm/process/process_group.h"
#include "plait/comm/sharding/distribution.h"
#include "plait/comm/transport/mpi_part.h"
#include "plait/runtime/base/library.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/plan/topology.h"

namespace plait {

absl::StatusOr<Processes> Processes::JoinAt(const void* communicator, size_t bytes,
                                            const ProcessOptions& options) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<Processes> {
    internal::Library part("libplait-mpi.so", "PlaitOpenMpi1");
    const auto open = part.Find<decltype(PlaitOpenMpi1)>("PlaitOpenMpi1");
    ABSL_RETURN_IF_ERROR(internal::Annotate("this needs Plait's optional MPI part", part.status()));
    const char* why = nullptr;
    std::unique_ptr<HostTransport> transport(open(communicator, bytes, &why));
    if (transport == nullptr) return absl::FailedPreconditionError(why);
    return Over(std::move(transport), options);
  });
}

absl::StatusOr<Processes> Processes::Over(std::unique_ptr<HostTransport> transport,
                                          const ProcessOptions& options) {
  if (transport == nullptr) return internal::BadInput("the transport is null");
  if (transport->rank() < 0 || transport->rank() >= transport->size()) {
    return internal::BadInput("a transport of ", transport->size(), " processes has no rank ",
                              transport->rank());
  }
  return internal::CatchExceptions([&]() -> absl::StatusOr<Processes> {
    ABSL_ASSIGN_OR_RETURN(auto group, internal::ProcessGroup::Join(std::move(transport), options));
    return Processes(std::move(group));
  });
}

int Processes::rank() const { return group_->rank(); }
int Processes::size() const { return group_->size(); }

std::pair<int, int> Processes::PositionsOf(int mesh_size) const {
  const internal::Topology mesh{.devices = std::vector<internal::Device>(mesh_size),
                                .processes = size()};
  return {mesh.FirstOf(rank()), mesh.FirstOf(rank() + 1)};
}

TensorParts Processes::PartsOf(const std::vector<MeshAxis>& mesh, const Placement& placement,
                               const Shape& shape) const {
  const auto grid = internal::Mesh::Create(mesh);
  if (!grid.ok()) return std::nullopt;
  const auto distribution = internal::Distribution::Resolve(placement, *grid, shape);
  if (!distribution.ok()) return std::nullopt;
  std::set<internal::Box> parts;
  for (auto [position, end] = PositionsOf(grid->size()); position < end; ++position) {
    if (distribution->Includes(position)) parts.insert(distribution->BoxAt(*grid, position));
  }
  return parts;
}

std::vector<std::string> Processes::DealGpus(int mesh_size, int gpus_on_host) const {
  const internal::Topology mesh{.devices = std::vector<internal::Device>(mesh_size),
                                .processes = size()};
  std::vector<std::string> names;
  for (int position = 0; position < mesh_size; ++position) {
    const int owner = mesh.ProcessOf(position);
    const int share = gpus_on_host / group_->HostSizeOf(owner);
    if (share == 0) return {};
    const int gpu = group_->HostRankOf(owner) * share + (position - mesh.FirstOf(owner)) % share;
    names.push_back(internal::Device{gpu}.name());
  }
  return names;
}

absl::Status Processes::Agree(const absl::Status& status,
                              const std::vector<std::pair<std::string, std::string>>& facts) const {
  const auto lock = group_->Lock();
  return internal::CatchExceptions(
      [&] { return group_->Compare("agreeing on a status", status, [&] { return facts; }); });
}

absl::StatusOr<std::vector<std::string>> Processes::Gather(std::string text) const {
  const auto lock = group_->Lock();
  return internal::CatchExceptions(
      [&] { return group_->Gather("gathering texts", std::move(text)); });
}

absl::Status Processes::Leave(const absl::Status& status) const {
  const auto lock = group_->Lock();
  return internal::CatchExceptions([&] { return group_->Leave(status); });
}

}  // namespace plait
