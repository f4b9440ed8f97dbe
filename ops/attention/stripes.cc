#include "plait/ops/attention/stripes.h"

#include <algorithm>
#include <utility>

#include "plait/ops/attention/operators.h"

namespace plait::internal {
namespace {

int64_t StripeLength(int64_t length, int64_t first, int64_t step) {
  return CeilDiv(std::max<int64_t>(length - first, 0), step);
}

enum class Dealing : uint8_t { kToStripes, kToPieces };

void Deal(Ring& ring, const Split& split, const PerRank& pieces, const PerRank& stripes,
          Dealing direction) {
  constexpr int kAxis = AttentionAxis::kSequence;
  const int64_t size = ring.size();
  // Each transfer is a copy, a wait and a record.
  if (!ring.plan().Admits(3 * std::min(split.length(), size * size))) return;
  std::vector<PlanBuilder::Transfer> transfers;
  for (int owner = 0; owner < size; ++owner) {
    for (int64_t first = 0; first < std::min(split.SizeOf(owner), size); ++first) {
      const int64_t row = split.bounds[owner] + first;
      const Operand rows = EveryNth(pieces[owner], kAxis, first, size);
      auto& [from, to] = transfers.emplace_back(
          rows, stripes[row % size].Slice(kAxis, row / size, rows.shape()[kAxis]));
      if (direction == Dealing::kToPieces) std::swap(from, to);
    }
  }
  ring.plan().Exchange(transfers);
}

}  // namespace

Operand EveryNth(const Operand& operand, int axis, int64_t first, int64_t step) {
  Operand view = operand.Slice(axis, first, StripeLength(operand.shape()[axis], first, step));
  view.layout.strides[axis] *= step;
  return view;
}

PerRank Stripe(Ring& ring, const Split& split, const PerRank& pieces) {
  PerRank stripes;
  for (int rank = 0; rank < ring.size(); ++rank) {
    Shape shape = pieces[rank].shape();
    shape[AttentionAxis::kSequence] = StripeLength(split.length(), rank, ring.size());
    stripes.push_back(ring[rank].Temporary(pieces[rank].dtype(), shape));
  }
  Deal(ring, split, pieces, stripes, Dealing::kToStripes);
  return stripes;
}

PerRank Unstripe(Ring& ring, const Split& split, const PerRank& stripes) {
  constexpr int kAxis = AttentionAxis::kSequence;
  PerRank pieces;
  for (int rank = 0; rank < ring.size(); ++rank) {
    // The buffer has an axis for the stripes, so that a plan can tell that their copies write
    // apart.
    const int64_t length = split.SizeOf(rank);
    Shape padded = stripes[rank].shape();
    padded[kAxis] = RoundUp(length, ring.size());
    const Shape dealt = {padded[0], padded[1], padded[kAxis] / ring.size(), ring.size(),
                         padded.back()};
    const Operand all =
        ring.plan().Reshape(ring[rank].Temporary(stripes[rank].dtype(), dealt), padded);
    ring.plan().Fill(all.Slice(kAxis, length, padded[kAxis] - length), 0);
    pieces.push_back(all.Slice(kAxis, 0, length));
  }
  Deal(ring, split, pieces, stripes, Dealing::kToPieces);
  return pieces;
}

}  // namespace plait::internal
