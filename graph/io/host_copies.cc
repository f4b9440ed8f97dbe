#include "plait/graph/io/host_copies.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/runtime/base/status.h"
#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Each process gets a comp node for its host, which also holds the pieces of its CPU positions. If
// there are GPUs, the comp nodes of the process's positions come before it.
Topology WithHosts(const Topology& mesh) {
  const bool has_gpus = std::ranges::any_of(mesh.devices, &Device::is_gpu);
  Topology topology{
      .devices = {}, .host_driven = true, .processes = mesh.processes, .rank = mesh.rank};
  for (int process = 0; process < mesh.processes; ++process) {
    for (int i = mesh.FirstOf(process); has_gpus && i < mesh.FirstOf(process + 1); ++i) {
      topology.devices.push_back(mesh.devices[i]);
    }
    topology.devices.emplace_back();
  }
  return topology;
}

class HostCopyPlanner {
 public:
  explicit HostCopyPlanner(const HostCopies::Request& request)
      : request_(request),
        mesh_(request.mesh),
        positions_(request.topology),
        distribution_(request.distribution),
        topology_(WithHosts(positions_)),
        plan_(topology_, request.threads),
        copies_{.pieces = std::vector<HostCopies::Piece>(mesh_.size())} {
    plan_.Label(request.label);
  }

  absl::StatusOr<HostCopies> Feed() && {
    const Operand whole = plan_.Borrow(HostOf(positions_.rank), request_.whole, /*given=*/true);
    std::map<std::pair<Device, Box>, int> first_holders;
    for (int position = 0; position < mesh_.size(); ++position) {
      if (!distribution_.Includes(position) || !positions_.IsLocal(position)) continue;
      const Box box = distribution_.BoxAt(mesh_, position);
      const auto [first, is_first] =
          first_holders.try_emplace({positions_.devices[position], box}, position);
      if (!is_first) {
        copies_.pieces[position] = copies_.pieces[first->second];
      } else if (const std::optional<int64_t> offset = OffsetInPlace(position)) {
        Record(position, plan_.Given(CompNodeOf(position), request_.dtype, box.shape), offset);
      } else {
        const Operand piece =
            plan_.Expose(plan_.New(CompNodeOf(position), request_.dtype, box.shape));
        const Operand part = whole.Slice(box);
        plan_.Copy(positions_.OnGpu(position) ? plan_.As(request_.dtype, part) : part, piece);
        Record(position, piece, std::nullopt);
      }
    }
    return std::move(*this).Finish(whole);
  }

  absl::StatusOr<HostCopies> Fetch() && {
    const DType storage = distribution_.StorageOf(request_.dtype);
    bool any_in_place = false;
    held_.resize(mesh_.size());
    downloaded_.resize(mesh_.size());
    for (int position = 0; position < mesh_.size(); ++position) {
      if (!distribution_.Includes(position)) continue;
      const Shape shape = distribution_.BoxAt(mesh_, position).shape;
      held_[position] = plan_.Given(CompNodeOf(position), storage, shape);
      if (!positions_.IsLocal(position)) continue;
      // Only one of the replicas may write to the whole tensor.
      const bool supplies = SupplierOf(position, positions_.rank) == position;
      Record(position, held_[position], supplies ? OffsetInPlace(position) : std::nullopt);
      any_in_place = any_in_place || copies_.pieces[position].offset.has_value();
    }

    // Where the copies alone must fill a dense tensor, the verifier can check that they do.
    const int host = HostOf(positions_.rank);
    const bool filled = request_.whole.IsDense() && !any_in_place;
    const Operand whole =
        filled ? plan_.Expose(NewWhole(host)) : plan_.Borrow(host, request_.whole, /*given=*/false);
    const Operand total = filled || distribution_.partial == 0 ? whole : NewWhole(host);
    std::vector<PlanBuilder::Summation> sums;
    for (int process = 0; process < positions_.processes; ++process) {
      Assemble(process, process == positions_.rank ? total : NewWhole(HostOf(process)), sums);
    }
    plan_.Sum(sums);
    if (total != whole) plan_.Copy(total, whole);
    copies_.collective = positions_.processes > 1;
    return std::move(*this).Finish(whole);
  }

 private:
  int HostOf(int process) const { return topology_.FirstOf(process + 1) - 1; }

  int CompNodeOf(int position) const {
    const int process = positions_.ProcessOf(position);
    return positions_.OnGpu(position) ? position + process : HostOf(process);
  }

  Operand NewWhole(int host) { return plan_.New(host, request_.dtype, request_.whole.shape); }

  std::optional<int64_t> OffsetInPlace(int position) const {
    const Layout part = request_.whole.Slice(distribution_.BoxAt(mesh_, position));
    if (!request_.allow_in_place || positions_.OnGpu(position) || distribution_.partial != 0 ||
        part.dtype != request_.dtype || !part.IsDense()) {
      return std::nullopt;
    }
    return part.offset * SizeOf(part.dtype);
  }

  void Record(int position, const Operand& piece, std::optional<int64_t> offset) {
    copies_.pieces[position] = {plan_.SlotOf(piece), piece.layout.bytes(), offset};
  }

  // Of the positions that hold the same piece, returns the first in `process`, or else the first.
  int SupplierOf(int position, int process) const {
    if (distribution_.device) return position;
    const MeshAxes replicas = ~(distribution_.sharded() | distribution_.partial);
    for (int rank = 0, count = mesh_.SizeOf(replicas); rank < count; ++rank) {
      const int replica = mesh_.Peer(replicas, position, rank);
      if (positions_.ProcessOf(replica) == process) return replica;
    }
    return mesh_.Peer(replicas, position, 0);
  }

  // A GPU's piece reaches other processes through its own host.
  Operand PieceFor(int process, int position) {
    const int owner = positions_.ProcessOf(position);
    if (owner == process) return held_[position];
    Operand& downloaded = downloaded_[position];
    if (downloaded.buffer == kNone) downloaded = plan_.On(HostOf(owner), held_[position]);
    return downloaded;
  }

  // Adds a sum for each shard of the process's whole tensor. It has one term unless it is partial.
  void Assemble(int process, const Operand& whole, std::vector<PlanBuilder::Summation>& sums) {
    const MeshAxes sharded = distribution_.sharded();
    for (int shard = 0; shard < mesh_.SizeOf(sharded); ++shard) {
      const int first = distribution_.device.value_or(mesh_.Peer(sharded, 0, shard));
      std::vector<Operand> terms;
      for (int term = 0; term < mesh_.SizeOf(distribution_.partial); ++term) {
        const int supplier = SupplierOf(mesh_.Peer(distribution_.partial, first, term), process);
        if (process == positions_.rank && copies_.pieces[supplier].offset) continue;
        terms.push_back(PieceFor(process, supplier));
      }
      if (terms.empty()) continue;
      sums.push_back({std::move(terms), whole.Slice(distribution_.BoxAt(mesh_, first))});
    }
  }

  absl::StatusOr<HostCopies> Finish(const Operand& whole) && {
    copies_.whole_slot = plan_.SlotOf(whole);
    if (plan_.count() > 0 || copies_.collective) {
      ABSL_ASSIGN_OR_RETURN(Plan plan, FinishPlan(std::move(plan_), /*join_kernels=*/false));
      copies_.plan = std::make_unique<Plan>(std::move(plan));
    }
    return std::move(copies_);
  }

  const HostCopies::Request& request_;
  const Mesh& mesh_;
  const Topology& positions_;
  const Distribution& distribution_;
  const Topology topology_;
  PlanBuilder plan_;
  HostCopies copies_;
  std::vector<Operand> held_;        // Indexed by mesh position.
  std::vector<Operand> downloaded_;  // Indexed by mesh position.
};

}  // namespace

absl::StatusOr<HostCopies> HostCopies::Feed(const Request& request) {
  return HostCopyPlanner(request).Feed();
}

absl::StatusOr<HostCopies> HostCopies::Fetch(const Request& request) {
  return HostCopyPlanner(request).Fetch();
}

absl::Status HostCopies::Prepare(const CompNodes& comp_nodes) {
  if (plan == nullptr) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(executable,
                        Executable::Create(std::move(*std::exchange(plan, nullptr)), comp_nodes));
  return absl::OkStatus();
}

}  // namespace plait::internal
