// The cross-entropy of logits against class labels.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/ops/cross_entropy/loss_reduction.h"

namespace plait {

struct CrossEntropyOptions {
  LossReduction reduction = LossReduction::kMean;
};

// Takes logits [..., C] and integer labels [...], and returns f32. The mean of no rows is 0. If C
// is sharded, the positions exchange three numbers for each row. A label outside C fails the run.
// If C is large and the logits are a product that nothing else reads, they are never all stored.
Var cross_entropy(Arg logits, Arg labels, CrossEntropyOptions options = {});

}  // namespace plait
