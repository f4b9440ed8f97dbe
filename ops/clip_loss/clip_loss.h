// The contrastive loss of CLIP, which needs no matrix of logits.
#pragma once

#include <vector>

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

namespace internal {

// These are the two passes of the mean, for a host whose own autograd runs them at different times.
// A graph that has them can only be compiled.
//
// Returns the loss, and the folds of the rows and of the columns, each f32 [2, N].
std::vector<Var> ClipLossForward(Arg image, Arg text, Arg scale);
// Returns the gradients of the three inputs. The scalar `weight` is the gradient of a pair's loss.
std::vector<Var> ClipLossBackward(Arg image, Arg text, Arg scale, Arg row_folds, Arg column_folds,
                                  Arg weight);

}  // namespace internal
}  // namespace plait
