// The cross-entropy of logits against class labels.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/ops/loss_reduction.h"

namespace plait {

struct CrossEntropyOptions {
  LossReduction reduction = LossReduction::kMean;
};

// For logits [..., C] and integer labels [...], in f32. The mean of no rows is 0. If C is sharded,
// the positions exchange three numbers a row. A label outside C fails the run.
Var cross_entropy(Arg logits, Arg labels, CrossEntropyOptions options = {});

}  // namespace plait
