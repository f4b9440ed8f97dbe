#include "plait/comm/redistribute.h"

#include <algorithm>
#include <utility>

namespace plait::internal {
namespace {

class Redistribution {
 public:
  Redistribution(PlanBuilder& plan, const Mesh& mesh, const Pieces& from, const Distribution& to)
      : plan_(plan),
        mesh_(mesh),
        from_(from),
        to_(to),
        summed_(from.distribution.partial & ~to.partial),
        sharers_(to.device ? 0 : summed_ & ~to.sharded()),
        storage_(to.StorageOf(from.dtype)) {}

  Pieces Emit() {
    Pieces result{from_.dtype, to_, std::vector<Operand>(mesh_.size())};
    plan_.BeginExchange();
    for (int position = 0; position < mesh_.size(); ++position) {
      if (to_.Includes(position)) result.at[position] = Assemble(position);
    }
    if (sharers_ != 0) {
      plan_.BeginExchange();
      for (int position = 0; position < mesh_.size(); ++position) GatherShares(position, result);
    }
    return result;
  }

 private:
  // A box of the source, and the position nearest to the asker that holds it.
  struct Block {
    Box box;
    int holder;
  };

  Operand Assemble(int position) {
    const Box box = to_.BoxAt(mesh_, position);
    const Box share = ShareOf(box, position);
    const std::vector<Block> blocks = BlocksIn(share, position);
    if (blocks.size() == 1 && summed_ == 0 && blocks[0].holder == position &&
        Counts(blocks[0], position)) {
      return plan_.As(storage_, Source(position, box));
    }
    Operand piece = plan_.New(position, storage_, box.shape);
    for (const Block& block : blocks) {
      std::vector<Operand> terms;
      for (int rank = 0; Counts(block, position) && rank < mesh_.SizeOf(summed_); ++rank) {
        terms.push_back(Source(mesh_.Peer(summed_, block.holder, rank), block.box));
      }
      plan_.Sum(terms, piece.Slice(block.box.Within(box)));
    }
    return piece;
  }

  // Positions that need the same sum each compute a share of it and then swap shares, which
  // moves less than if each fetched every term.
  Box ShareOf(Box box, int position) const {
    if (sharers_ == 0) return box;
    const int count = mesh_.SizeOf(sharers_);
    const int rank = mesh_.RankIn(sharers_, position);
    if (box.shape.empty()) return rank == 0 ? box : Box::Whole({0});  // A scalar, or nothing.
    // An early axis keeps a share's memory together, if it is long enough to be fair.
    auto length = std::ranges::find_if(
        box.shape, [&](int64_t n) { return n % count == 0 || n >= 8 * int64_t{count}; });
    if (length == box.shape.end()) length = std::ranges::max_element(box.shape);
    const int64_t begin = *length * rank / count;
    box.begin[length - box.shape.begin()] += begin;
    *length = *length * (rank + 1) / count - begin;
    return box;
  }

  void GatherShares(int position, const Pieces& result) {
    const Box box = to_.BoxAt(mesh_, position);
    for (int rank = 0; rank < mesh_.SizeOf(sharers_); ++rank) {
      const int peer = mesh_.Peer(sharers_, position, rank);
      const Box share = ShareOf(box, peer);
      if (peer == position || ElementCount(share.shape) == 0) continue;
      plan_.Copy(result.at[peer].Slice(share.Within(box)),
                 result.at[position].Slice(share.Within(box)));
    }
  }

  std::vector<Block> BlocksIn(const Box& wanted, int position) const {
    if (ElementCount(wanted.shape) == 0) return {};
    std::vector<Block> blocks = {{wanted, from_.distribution.device.value_or(position)}};
    for (int axis = 0; axis < Count(wanted.shape); ++axis) {
      const Split& split = from_.distribution.splits[axis];
      const int64_t begin = wanted.begin[axis];
      const int64_t end = begin + wanted.shape[axis];
      const auto first =
          static_cast<int>(std::ranges::upper_bound(split.bounds, begin) - split.bounds.begin()) -
          1;
      for (const Block& coarse : std::exchange(blocks, {})) {
        for (int piece = first; split.bounds[piece] < end; ++piece) {
          if (split.SizeOf(piece) == 0) continue;
          Block& block =
              blocks.emplace_back(coarse.box, mesh_.Peer(split.over, coarse.holder, piece));
          block.box.begin[axis] = std::max(begin, split.bounds[piece]);
          block.box.shape[axis] = std::min(end, split.bounds[piece + 1]) - block.box.begin[axis];
        }
      }
    }
    return blocks;
  }

  // Along an axis that is to be partial, one position contributes a block and the others zeros:
  // its holder, or the first of many.
  bool Counts(const Block& block, int position) const {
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
  const MeshAxes summed_;
  const MeshAxes sharers_;
  const DType storage_;
};

}  // namespace

Pieces Redistribute(PlanBuilder& plan, const Mesh& mesh, const Pieces& from,
                    const Distribution& to) {
  if (from.distribution == to) return from;
  return Redistribution(plan, mesh, from, to).Emit();
}

double MovedElements(const Mesh& mesh, const Distribution& from, const Distribution& to) {
  if (from == to) return 0;
  const MeshAxes summed = from.partial & ~to.partial;
  const double terms = mesh.SizeOf(summed);
  const double sharers = to.device ? 1 : mesh.SizeOf(summed & ~to.sharded());
  double moved = 0;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!to.Includes(position)) continue;
    const Box box = to.BoxAt(mesh, position);
    const auto needed = static_cast<double>(ElementCount(box.shape));
    const auto held = static_cast<double>(
        from.Includes(position) ? ElementCount(box.Intersect(from.BoxAt(mesh, position)).shape)
                                : 0);
    moved += (needed * terms - held + needed * (sharers - 1)) / sharers;
  }
  return moved;
}

}  // namespace plait::internal
