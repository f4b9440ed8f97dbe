// The cross-entropy of a linear layer, without its matrix of logits.
#pragma once

#include "plait/graph/ir/match.h"
#include "plait/ops/cross_entropy/cross_entropy.h"

namespace plait::internal {

struct LinearOptions {
  bool transposed = false;    // The weight is [C, D], and not [D, C].
  DType dtype = DType::kF32;  // The logits are rounded to this, which is f32 or the dtype of x.

  int class_axis() const { return transposed ? 0 : 1; }
};

// Stands for the logits x weight + bias, where x is [..., D] and the bias is [C] or null.
struct LinearLayer {
  Var x;
  Var weight;
  Var bias;
  LinearOptions options;
};

// Computes the logits a chunk of classes at a time, and again for the gradient.
Var LinearCrossEntropy(const LinearLayer& layer, Var labels, CrossEntropyOptions options);

// Returns that loss if `logits` are those of a linear layer with many classes, and otherwise null.
Var FuseLinearCrossEntropy(const Match& logits, Var labels, CrossEntropyOptions options);

}  // namespace plait::internal
