// Deals the rows of a sequence round a ring, like cards: of N positions, position r gets rows r,
// r + N, r + 2N and so on. Under a causal mask, any stripe of queries then sees about half of any
// stripe of keys, so all positions have the same work at every step, whatever the pieces were.
#pragma once

#include "plait/graph/ir/ring.h"

namespace plait::internal {

// Returns the view of every `step`th index of an axis, from `first` on.
Operand EveryNth(const Operand& operand, int axis, int64_t first, int64_t step);

// The tensors have four axes, and `split` gives the pieces of the third.
PerRank Stripe(Ring& ring, const Split& split, const PerRank& pieces);
PerRank Unstripe(Ring& ring, const Split& split, const PerRank& stripes);

}  // namespace plait::internal
