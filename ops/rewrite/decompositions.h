// The fused operators, spelled out with plain ones. They take the operators' own inputs.
#pragma once

#include <vector>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/loss_reduction.h"
#include "plait/ops/norm/norm.h"
#include "plait/ops/softmax/softmax.h"

namespace plait::internal {

Var DecomposeGelu(Var x, GeluOptions options);
Var DecomposeNorm(const std::vector<Var>& in, RmsNormOptions options);  // With a beta, layer_norm.
Var DecomposeSoftmax(const std::vector<Var>& in, SoftmaxOptions options);
Var DecomposeClipLoss(const std::vector<Var>& in, LossReduction reduction);
Var DecomposeCrossEntropy(const std::vector<Var>& in, LossReduction reduction);

}  // namespace plait::internal
