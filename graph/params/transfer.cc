#include "plait/graph/params/transfer.h"

#include <map>
#include <tuple>

#include "plait/comm/process/process_group.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/map.h"

namespace plait::internal {
namespace {

Tensor Part(const Tensor& whole, const Box& box) { return whole.View(whole.layout().Slice(box)); }

// Whether this is the first of the positions that hold some part of the whole.
bool Supplies(const Distribution& sharding, const Mesh& mesh, int position) {
  return sharding.device ? *sharding.device == position
                         : mesh.RankIn(~sharding.sharded(), position) == 0;
}

bool WritesInPlace(const Layout& whole, const Port& port, const Mesh& mesh, int position) {
  const Distribution& sharding = port.distribution;
  return sharding.partial == 0 && Supplies(sharding, mesh, position) &&
         whole.Slice(sharding.BoxAt(mesh, position)).IsDense();
}

}  // namespace

absl::StatusOr<HostPieces> Scatter(const Tensor& whole, DType dtype,
                                   const Distribution& distribution, const Mesh& mesh,
                                   const Topology& topology, HostCopies* again) {
  if (IsFloat(whole.dtype()) && !IsFloat(dtype)) {
    return BadInput("it is declared as ", dtype, " but given as ", whole.dtype());
  }
  HostPieces pieces(mesh.size());
  std::map<Box, int> first_holder;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!distribution.Includes(position) || !topology.IsLocal(position)) continue;
    const auto [entry, is_first] =
        first_holder.emplace(distribution.BoxAt(mesh, position), position);
    if (is_first) {
      const Tensor part = Part(whole, entry->first);
      ABSL_ASSIGN_OR_RETURN(pieces[position], part.To(dtype));
      if (again != nullptr && !part.dense()) again->Copy(part, pieces[position]);
    } else {
      pieces[position] = pieces[entry->second];
    }
  }
  return pieces;
}

absl::StatusOr<DevicePieces> Deliver(
    const HostPieces& pieces, const CompNodes& comp_nodes,
    absl::FunctionRef<absl::StatusOr<Memory>(int, int64_t)> allocate, HostCopies* again) {
  DevicePieces delivered(pieces.size());
  // Pieces of a broadcast tensor may start at one address and differ in size.
  std::map<std::tuple<Device, const std::byte*, int64_t>, Memory> copies;
  for (int position = 0; position < Count(pieces); ++position) {
    const Tensor& piece = pieces[position];
    const Device device = comp_nodes.topology.devices[position];
    const int64_t bytes = piece.layout().bytes();
    if (bytes == 0) continue;
    Memory& copy = copies[{device, piece.data(), bytes}];
    if (copy == nullptr && device.is_gpu()) {
      ABSL_ASSIGN_OR_RETURN(copy, allocate(position, bytes));
      if (again != nullptr) {
        again->Upload(*comp_nodes.gpus, device, piece, copy.get());
      } else {
        ABSL_RETURN_IF_ERROR(comp_nodes.gpus->Upload(device, piece.data(), copy.get(), bytes));
      }
    } else if (copy == nullptr) {
      copy = Memory(std::make_shared<Tensor>(piece), piece.data());
    }
    delivered[position] = copy;
  }
  return delivered;
}

absl::StatusOr<DevicePieces> AllocatePieces(const Port& param, const Mesh& mesh,
                                            const CompNodes& comp_nodes) {
  const Distribution& sharding = param.distribution;
  DevicePieces pieces(mesh.size());
  std::map<std::pair<Device, Box>, Memory> blocks;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!sharding.Includes(position) || !comp_nodes.topology.IsLocal(position)) continue;
    const Box box = sharding.BoxAt(mesh, position);
    const int64_t bytes = ElementCount(box.shape) * SizeOf(param.dtype);
    Memory& block = blocks[{comp_nodes.topology.devices[position], box}];
    if (block == nullptr && bytes > 0) {
      ABSL_ASSIGN_OR_RETURN(
          block, Annotate(param.name + " (update)", comp_nodes.Allocate(position, bytes)));
    }
    pieces[position] = block;
  }
  return pieces;
}

int64_t OutputBuffers::Bytes(const Port& port, const Mesh& mesh) {
  const Distribution& sharding = port.distribution;
  const Layout whole = Layout::Dense(port.dtype, sharding.shape());
  int64_t bytes = whole.bytes();
  for (int position = 0; position < mesh.size(); ++position) {
    if (!sharding.Includes(position) || WritesInPlace(whole, port, mesh, position)) continue;
    bytes +=
        ElementCount(sharding.BoxAt(mesh, position).shape) * SizeOf(sharding.StorageOf(port.dtype));
  }
  return bytes;
}

absl::StatusOr<OutputBuffers> OutputBuffers::For(const Tensor& whole, const Port& port,
                                                 const Mesh& mesh) {
  const Distribution& sharding = port.distribution;
  OutputBuffers buffers;
  buffers.whole_ = whole;
  buffers.pieces_.resize(mesh.size());
  for (int position = 0; position < mesh.size(); ++position) {
    if (!sharding.Includes(position)) continue;
    const Box box = sharding.BoxAt(mesh, position);
    if (WritesInPlace(whole.layout(), port, mesh, position)) {
      buffers.pieces_[position] = Part(buffers.whole_, box);
    } else {
      ABSL_ASSIGN_OR_RETURN(buffers.pieces_[position],
                            Tensor::Allocate(sharding.StorageOf(port.dtype), box.shape));
    }
  }
  return buffers;
}

HostCopies OutputBuffers::Fetching(const Port& port, const Mesh& mesh, const CompNodes& comp_nodes,
                                   std::span<std::byte* const> addresses) const {
  const Distribution& sharding = port.distribution;
  const Topology& topology = comp_nodes.topology;
  HostCopies copies;
  std::vector<ProcessGroup::Block> blocks;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!Supplies(sharding, mesh, mesh.Peer(sharding.partial, position, 0))) continue;
    const Tensor& piece = pieces_[position];
    blocks.push_back({topology.ProcessOf(position), piece.data(), piece.layout().bytes()});
    if (!topology.IsLocal(position) || piece.size() == 0) continue;
    if (topology.OnGpu(position)) {
      copies.Download(*comp_nodes.gpus, topology.devices[position], addresses[position], piece);
    } else if (addresses[position] != piece.data()) {
      copies.Copy(*Tensor::Borrow(addresses[position], piece.dtype(), piece.shape()), piece);
    }
  }
  if (ProcessGroup* group = comp_nodes.group.get()) {
    const ProcessGroup::Fingerprint fingerprint = {
        {"what they fetch", absl::StrCat(port.name, " ", ToString(sharding.shape()))}};
    copies.Add([=, kept = *this, downloads = std::exchange(copies, {})]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(group->Agree(Phase::kFetching, downloads.Run(), fingerprint));
      absl::Status status = group->Broadcast(blocks);
      if (!status.ok()) LeakOnPurpose(std::make_shared<OutputBuffers>(kept));
      return status;
    });
  }
  copies.Append(Assembling(port, mesh));
  return copies;
}

HostCopies OutputBuffers::Assembling(const Port& port, const Mesh& mesh) const {
  const Distribution& sharding = port.distribution;
  HostCopies copies;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!Supplies(sharding, mesh, position) ||
        WritesInPlace(whole_.layout(), port, mesh, position)) {
      continue;
    }
    const Tensor part = Part(whole_, sharding.BoxAt(mesh, position));
    if (sharding.partial == 0) {
      copies.Copy(pieces_[position], part);
      continue;
    }
    std::vector<Tensor> terms(mesh.SizeOf(sharding.partial));
    for (int rank = 0; rank < Count(terms); ++rank) {
      terms[rank] = pieces_[mesh.Peer(sharding.partial, position, rank)];
    }
    copies.Add([terms, part]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const Tensor sum,
                            Cast(terms[0], terms[0].dtype()));  // The pieces stay as they are.
      for (const Tensor& term : std::span(terms).subspan(1)) cpu::AddTo(sum, term);
      CopyElements(sum, part);
      return absl::OkStatus();
    });
  }
  return copies;
}

}  // namespace plait::internal
