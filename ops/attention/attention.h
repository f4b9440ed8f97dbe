// Scaled dot-product attention.
#pragma once

#include <optional>

#include "plait/graph/ir/graph.h"
#include "plait/ops/softmax/softmax.h"

namespace plait {

struct AttentionOptions {
  std::optional<double> scale;  // The default is 1 / sqrt(D).
  Causal causal = Causal::kNone;
};

// Returns softmax(scale * q k^T) v as [B, H, Lq, E], for q [B, H, Lq, D], k [B, G, Lk, D] and
// v [B, G, Lk, E]. G divides H, and neighbouring heads share a key head. A query that sees no key
// gives zeros. Neither direction stores the scores, so memory is linear in the lengths.
Var attention(Arg q, Arg k, Arg v, AttentionOptions options = {});
// `mask` broadcasts to [B, H, Lq, Lk]. One of bool or u8 hides an entry where it is nonzero. One of
// a float type is added to the scaled scores, and has a gradient.
Var attention(Arg q, Arg k, Arg v, Arg mask, AttentionOptions options = {});

}  // namespace plait
