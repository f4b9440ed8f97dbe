// Caches of a fixed capacity, and language models that keep theirs as state.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

struct AppendOptions {
  int64_t axis = 0;
};

// Returns `cache` with `rows` in place of its entries from index `length` on, along the axis.
// `length` is an integer scalar, and a run fails if the rows do not fit. If `cache` is a state, it
// is written in place. No run changes the entries before `length`, so a caller that advances the
// length only after a run has succeeded loses nothing to one that fails.
Var append(Arg cache, Arg rows, Arg length, AppendOptions options = {});

// Rewrites a causal language model that is fed its `past_key_values` so that it keeps them as
// state, and computes only the last token's logits. The result suits a `Generator`. A graph that
// has state already is left as it is.
absl::Status ConvertForGeneration(Graph& graph);

}  // namespace plait
