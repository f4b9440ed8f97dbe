// The ways in which models spell out what Plait has one operator for. Each function gives the
// replacement for a var, or null. In a half type, the replacement rounds once, where the steps each
// did.
#pragma once

#include "plait/graph/ir/match.h"

namespace plait::internal {

// The norms, GELU, SiLU, and a softmax whose NaNs are cleared.
Var FuseElementwise(const Match& y);

// A softmax of scaled or biased logits.
Var FuseSoftmax(const Match& y);

// A swap of the last two axes by way of rank 3, which would lose a shard of the heads.
Var FuseTranspose(const Match& y);

}  // namespace plait::internal
