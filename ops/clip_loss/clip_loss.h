// The contrastive loss of CLIP, which needs no matrix of logits.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/ops/cross_entropy/loss_reduction.h"

namespace plait {

struct ClipLossOptions {
  LossReduction reduction = LossReduction::kMean;
};

// `image` and `text` have shape [N, D], and are not normalised here. The logits are scale * image
// text^T. The loss of a pair is the average of two cross-entropies, one along its row and one along
// its column. The result is those N losses, or their mean, in f32.
//
// The mean is over the whole batch, so its gradients need no further scaling. Code ported from a
// PyTorch ring loss may expect a mean for each rank, and gradients W times larger for DDP to
// average; kNone allows any such weighting.
Var clip_loss(Arg image, Arg text, Arg scale, ClipLossOptions options = {});

}  // namespace plait
