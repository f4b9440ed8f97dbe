// The contrastive loss of CLIP, without its matrix of logits.
#pragma once

#include "plait/graph/ir/graph.h"
#include "plait/ops/loss_reduction.h"

namespace plait {

struct ClipLossOptions {
  LossReduction reduction = LossReduction::kMean;
};

// For image and text [N, D], which it does not normalise, the logits are scale * image text^T.
// A pair's loss averages two cross-entropies against its own logit: along its row, and along its
// column. Gives those N losses, or their mean, in f32.
//
// The mean is over the whole batch, so its gradients need no further scaling. Code ported from a
// PyTorch ring loss may expect a mean for each rank, and gradients W times larger for DDP to
// average; kNone allows any such weighting.
Var clip_loss(Arg image, Arg text, Arg scale, ClipLossOptions options = {});

}  // namespace plait
