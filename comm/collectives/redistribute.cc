#include "plait/comm/collectives/redistribute.h"

#include <algorithm>
#include <utility>

#include "plait/comm/collectives/collectives.h"

namespace plait::internal {
namespace {

// Calls `visit` for each piece that has some of the indices from `begin` up to `end`.
template <class Visit>
void ForEachPieceIn(const Split& split, int64_t begin, int64_t end, const Visit& visit) {
  const auto after = std::ranges::upper_bound(split.bounds, begin) - split.bounds.begin();
  for (auto piece = static_cast<int>(after) - 1; split.bounds[piece] < end; ++piece) {
    if (split.SizeOf(piece) > 0) visit(piece);
  }
}

// Makes each position fetch what it needs of the source's pieces, and add the partial ones.
class Fetching {
 public:
  Fetching(PlanBuilder& plan, const Mesh& mesh, const Pieces& from, const Distribution& to)
      : plan_(plan),
        mesh_(mesh),
        from_(from),
        to_(to),
        summed_(from.distribution.partial & ~to.partial) {
    holders_.reserve(to.splits.size());
    for (int axis = 0; axis < Count(to.splits); ++axis) {
      holders_.push_back(from.distribution.HoldersAlong(axis));
    }
  }

  Pieces Emit() {
    Pieces result{from_.dtype, to_, std::vector<Operand>(mesh_.size())};
    const bool admitted = plan_.Admits(Instructions());
    for (int position = 0; position < mesh_.size(); ++position) {
      if (!to_.Includes(position)) continue;
      const DType storage = to_.StorageOf(from_.dtype);
      const Box box = to_.BoxAt(mesh_, position);
      result.at[position] =
          admitted ? Assemble(position, storage, box) : plan_.New(position, storage, box.shape);
    }
    plan_.Sum(sums_);
    return result;
  }

 private:
  // Holds a box of the source, and its holder that is nearest to the position that needs it.
  struct Block {
    Box box;
    int holder;
  };

  // Estimates the number of instructions. A position holds at most one of its terms, and each other
  // term takes a copy, a wait and perhaps an addition.
  int64_t Instructions() const {
    int64_t fetched = 0;
    for (int position = 0; position < mesh_.size(); ++position) {
      const Box box = to_.BoxAt(mesh_, position);
      if (!to_.Includes(position) || ElementCount(box.shape) == 0) continue;
      int64_t terms = mesh_.SizeOf(summed_);
      for (int axis = 0; axis < Count(box.shape); ++axis) {
        int pieces = 0;
        ForEachPieceIn(holders_[axis], box.begin[axis], box.begin[axis] + box.shape[axis],
                       [&](int /*piece*/) { ++pieces; });
        terms *= pieces;
      }
      fetched += terms - 1;
    }
    return fetched * (summed_ == 0 ? 2 : 3);
  }

  Operand Assemble(int position, DType storage, const Box& box) {
    const std::vector<Block> blocks = BlocksIn(box, position);
    if (blocks.size() == 1 && summed_ == 0 && blocks[0].holder == position &&
        Contributes(position, blocks[0])) {
      return plan_.As(storage, Source(position, box));
    }
    Operand piece = plan_.New(position, storage, box.shape);
    for (const Block& block : blocks) {
      std::vector<Operand> terms(Contributes(position, block) ? mesh_.SizeOf(summed_) : 0);
      for (int rank = 0; rank < Count(terms); ++rank) {
        terms[rank] = Source(mesh_.Peer(summed_, block.holder, rank), block.box);
      }
      sums_.push_back({std::move(terms), piece.Slice(block.box.Within(box))});
    }
    return piece;
  }

  std::vector<Block> BlocksIn(const Box& wanted, int position) const {
    if (ElementCount(wanted.shape) == 0) return {};
    std::vector<Block> blocks = {{wanted, from_.distribution.device.value_or(position)}};
    for (int axis = 0; axis < Count(wanted.shape); ++axis) {
      const Split& split = holders_[axis];
      const int64_t begin = wanted.begin[axis];
      const int64_t end = begin + wanted.shape[axis];
      for (const Block& coarse : std::exchange(blocks, {})) {
        ForEachPieceIn(split, begin, end, [&](int piece) {
          Block& block =
              blocks.emplace_back(coarse.box, mesh_.Peer(split.over, coarse.holder, piece));
          block.box.begin[axis] = std::max(begin, split.bounds[piece]);
          block.box.shape[axis] = std::min(end, split.bounds[piece + 1]) - block.box.begin[axis];
        });
      }
    }
    return blocks;
  }

  // Along an axis that is to be partial, a block must count once. So one position keeps it and
  // the others take zeros: its holder, or the first if all of them hold a copy.
  bool Contributes(int position, const Block& block) const {
    const Distribution& from = from_.distribution;
    const MeshAxes copies = from.device ? 0 : to_.partial & ~from.partial & ~from.sharded();
    return mesh_.RankIn(to_.partial, block.holder) == mesh_.RankIn(to_.partial, position) &&
           mesh_.RankIn(copies, position) == 0;
  }

  Operand Source(int holder, const Box& box) const {
    return from_.at[holder].Slice(box.Within(from_.distribution.BoxAt(mesh_, holder)));
  }

  PlanBuilder& plan_;
  const Mesh& mesh_;
  const Pieces& from_;
  const Distribution& to_;
  const MeshAxes summed_;  // These axes are partial only in the source.
  std::vector<Split> holders_;
  std::vector<PlanBuilder::Summation> sums_;
};

// Returns the mesh axes that go from partial to replicated. Their positions all want the same sums,
// which an all-reduce gives them for less than fetching every term would.
MeshAxes AllReduced(const Distribution& from, const Distribution& to) {
  return to.device ? 0 : from.partial & ~to.partial & ~to.sharded();
}

// Returns the distribution between the all-reduce and the fetching. The all-reduce goes where the
// pieces are smaller.
Distribution Midway(const Mesh& mesh, const Distribution& from, const Distribution& to) {
  const bool reduce_first = mesh.SizeOf(from.sharded()) > mesh.SizeOf(to.sharded());
  Distribution midway = reduce_first ? from : to;
  midway.partial ^= AllReduced(from, to);
  return midway;
}

// Returns whether the distributions differ only by an all-reduce.
bool OnlyAllReduces(const Distribution& from, const Distribution& to) {
  return from.splits == to.splits && from.micro_batch == to.micro_batch &&
         (from.partial ^ to.partial) == AllReduced(from, to);
}

Pieces AllReduceGroups(PlanBuilder& plan, const Mesh& mesh, const Pieces& from,
                       const Distribution& to) {
  const MeshAxes group = AllReduced(from.distribution, to);
  Pieces result{from.dtype, to, from.at};
  for (int first = 0; first < mesh.size(); ++first) {
    if (mesh.RankIn(group, first) != 0) continue;
    std::vector<Operand> terms(mesh.SizeOf(group));
    for (int rank = 0; rank < Count(terms); ++rank) {
      terms[rank] = from.at[mesh.Peer(group, first, rank)];
    }
    for (Operand& sum : AllReduce(plan, terms, to.StorageOf(from.dtype))) {
      result.at[plan.CompNodeOf(sum)] = sum;
    }
  }
  return result;
}

}  // namespace

Pieces Redistribute(PlanBuilder& plan, const Mesh& mesh, const Pieces& from,
                    const Distribution& to) {
  if (from.distribution == to) return from;
  if (AllReduced(from.distribution, to) == 0) return Fetching(plan, mesh, from, to).Emit();
  if (OnlyAllReduces(from.distribution, to)) return AllReduceGroups(plan, mesh, from, to);
  return Redistribute(plan, mesh,
                      Redistribute(plan, mesh, from, Midway(mesh, from.distribution, to)), to);
}

double MovedElements(const Mesh& mesh, const Distribution& from, const Distribution& to) {
  if (from == to) return 0;
  const bool all_reduces = AllReduced(from, to) != 0;
  if (all_reduces && !OnlyAllReduces(from, to)) {
    const Distribution midway = Midway(mesh, from, to);
    return MovedElements(mesh, from, midway) + MovedElements(mesh, midway, to);
  }
  const double terms = mesh.SizeOf(from.partial & ~to.partial);
  double moved = 0;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!to.Includes(position)) continue;
    const Box box = to.BoxAt(mesh, position);
    const auto needed = static_cast<double>(ElementCount(box.shape));
    const auto held = static_cast<double>(
        from.Includes(position) ? ElementCount(box.Intersect(from.BoxAt(mesh, position)).shape)
                                : 0);
    moved += all_reduces ? 2 * needed * (terms - 1) / terms : needed * terms - held;
  }
  return moved;
}

}  // namespace plait::internal
