// Recognises the exchanges that a transport can carry as one all-gather.
#include <algorithm>
#include <utility>

#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {
namespace {

// Describes one rank's part in an all-gather.
struct Gatherer {
  // Returns where the piece of rank `sender` ends up. A rank's own piece may be in place already.
  const Operand& Block(int sender) const {
    return arrivals[sender] != nullptr ? arrivals[sender]->to : piece;
  }

  bool HasRow() const {
    const Operand& first = Block(0);
    for (int sender = 0; sender < Count(arrivals); ++sender) {
      const Operand& block = Block(sender);
      if (block.buffer != first.buffer || block.dtype() != piece.dtype() ||
          !block.layout.IsDense() ||
          block.layout.offset != first.layout.offset + sender * piece.layout.size()) {
        return false;
      }
    }
    return true;
  }

  Operand piece;
  std::vector<PlanBuilder::Transfer*> arrivals;  // Indexed by the sender's rank.
};

// Returns one entry for each rank, or none unless the transport's transfers form an all-gather.
std::vector<Gatherer> GatherersOf(const PlanBuilder& plan, const Topology& topology,
                                  std::span<PlanBuilder::Transfer> transfers) {
  const auto carried = [&](const PlanBuilder::Transfer& transfer) {
    return topology.RouteOf(plan.CompNodeOf(transfer.from), plan.CompNodeOf(transfer.to)) ==
           Route::kTransport;
  };
  const int64_t pairs = std::ranges::count_if(transfers, carried);
  if (pairs == 0) return {};
  const std::vector<int> ranks = topology.GpuRanks();
  const int64_t count = std::ranges::max(ranks) + 1;
  if (pairs != count * (count - 1)) return {};

  std::vector<Gatherer> gatherers(count, {.arrivals = std::vector<PlanBuilder::Transfer*>(count)});
  const Operand& model = std::ranges::find_if(transfers, carried)->from;
  for (const PlanBuilder::Transfer& transfer : transfers) {
    if (!carried(transfer)) continue;
    if (transfer.from.dtype() != model.dtype() || transfer.from.shape() != model.shape()) return {};
    gatherers[ranks[plan.CompNodeOf(transfer.from)]].piece = transfer.from;
  }
  if (std::ranges::any_of(gatherers, [](const Gatherer& g) { return g.piece.buffer == kNone; })) {
    return {};
  }
  for (PlanBuilder::Transfer& transfer : transfers) {
    const int from = plan.CompNodeOf(transfer.from);
    const int to = plan.CompNodeOf(transfer.to);
    if (!topology.OnGpu(from) || !topology.OnGpu(to)) continue;
    Gatherer& receiver = gatherers[ranks[to]];
    if (transfer.from != gatherers[ranks[from]].piece || to != plan.CompNodeOf(receiver.piece) ||
        std::exchange(receiver.arrivals[ranks[from]], &transfer) != nullptr) {
      return {};
    }
  }
  return gatherers;
}

}  // namespace

// Returns whether the transfers give every GPU rank one equal piece from each of the others. If so,
// each rank then has the pieces side by side in one row, in the order of the ranks. If their
// destinations are laid out in another way, the transfers are redirected to a new row, and
// `landings` gains the copies out of it. So the answer does not depend on the strides of one
// process's memory, which the other processes do not know.
bool PlanBuilder::ArrangeAllGather(std::span<Transfer> transfers, std::vector<Transfer>& landings) {
  const std::vector<Gatherer> gatherers = GatherersOf(*this, plan_.topology, transfers);
  for (int rank = 0; rank < Count(gatherers); ++rank) {
    // Sends are better for a rank that does not need its own piece beside the others.
    const Gatherer& gatherer = gatherers[rank];
    const bool copies_own = gatherer.arrivals[rank] != nullptr && !gatherer.piece.shape().empty();
    if (!copies_own && !gatherer.HasRow()) return false;
  }
  for (const Gatherer& gatherer : gatherers) {
    if (gatherer.HasRow()) continue;
    Shape shape = gatherer.piece.shape();
    const int64_t length = shape[0];
    shape[0] *= Count(gatherers);
    const Operand row = New(CompNodeOf(gatherer.piece), gatherer.piece.dtype(), shape);
    for (int sender = 0; Transfer* arrival : gatherer.arrivals) {
      landings.push_back({row.Slice(0, sender++ * length, length), arrival->to});
      arrival->to = landings.back().from;
    }
  }
  return !gatherers.empty();
}

}  // namespace plait::internal
