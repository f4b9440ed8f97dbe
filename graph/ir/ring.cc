#include "plait/graph/ir/ring.h"

#include <algorithm>
#include <utility>

#include "plait/comm/collectives/collectives.h"

namespace plait::internal {
namespace {

std::vector<Operand> PartsAt(int rank, const std::vector<PerRank>& parts) {
  std::vector<Operand> held;
  held.reserve(parts.size());
  for (const PerRank& part : parts) held.push_back(part[rank]);
  return held;
}

std::vector<PerRank> Shifted(PlanBuilder& plan, std::vector<PerRank> parts) {
  for (PerRank& part : parts) part = RingShift(plan, part);
  return parts;
}

}  // namespace

std::vector<Ring> Ring::Along(Lowering& node, MeshAxes over) {
  std::vector<Ring> rings(node.mesh.SizeOf(~over));
  for (const Piece& piece : node.pieces()) {
    rings[node.mesh.RankIn(~over, piece.position())].pieces_.push_back(piece);
  }
  std::erase_if(rings, [](const Ring& ring) { return ring.size() == 0; });
  return rings;
}

PerRank Ring::Each(absl::FunctionRef<Operand(Piece&)> make) {
  PerRank operands;
  operands.reserve(pieces_.size());
  for (Piece& piece : pieces_) operands.push_back(make(piece));
  return operands;
}

Ring::Visit Ring::VisitOf(int rank, int owner, const std::vector<PerRank>& chunks,
                          const std::vector<PerRank>& results) {
  return {rank, owner, PartsAt(rank, chunks), PartsAt(rank, results)};
}

std::vector<PerRank> Ring::Start(Starter start, int distance) {
  std::vector<PerRank> results;
  for (int rank = 0; rank < size(); ++rank) {
    const std::vector<Operand> started = start(pieces_[rank], (rank + distance) % size());
    results.resize(started.size());
    for (int i = 0; i < Count(started); ++i) results[i].push_back(started[i]);
  }
  return results;
}

std::vector<PerRank> Ring::Circulate(const std::vector<PerRank>& chunks, Starter start,
                                     absl::FunctionRef<void(const Visit&)> visit) {
  std::vector<PerRank> results = Start(start, /*distance=*/1);

  // A visit is a kernel, and for each part and each result a copy, a wait and a record.
  const auto is_filled = [](const Operand& part) { return part.layout.size() > 0; };
  const int64_t visits = std::ranges::count_if(chunks[0], is_filled) * size();
  if (!plan().Admits(visits * (1 + 3 * (Count(chunks) + Count(results))))) return results;

  // At each step, a position works on the chunk of the owner that is `distance` ahead of it.
  const int first = results.empty() ? 0 : 1;
  const auto fetch = [&](const std::vector<PerRank>& previous, int distance) {
    return distance == 0 || distance >= size() ? chunks : Shifted(plan(), previous);
  };
  std::vector<PerRank> arriving = fetch(chunks, first);
  for (int distance = first; distance < first + size(); ++distance) {
    // This step's kernels wait for the results, so the results must be sent before the next chunk.
    if (distance > first) results = Shifted(plan(), std::move(results));
    const std::vector<PerRank> here = std::exchange(arriving, fetch(arriving, distance + 1));
    for (int rank = 0; rank < size(); ++rank) {
      visit(VisitOf(rank, (rank + distance) % size(), here, results));
    }
  }
  return results;
}

}  // namespace plait::internal
