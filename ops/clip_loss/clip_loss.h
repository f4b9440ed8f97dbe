// The contrastive loss of CLIP, without its matrix of logits.
#pragma once

#include "plait/graph/graph.h"

namespace plait {

enum class LossReduction : uint8_t { kMean, kNone };

struct ClipLossOptions {
  LossReduction reduction = LossReduction::kMean;
};

// With logits = scale * image text^T, for image and text [N, D], pair i costs half the sum of row
// i's and column i's cross-entropy against entry (i, i). The features are not normalised. The
// result is f32: [N], or the mean over all N pairs however they are split.
//
// The loss is the global mean, and its gradients are final. Ring losses written for PyTorch
// return each rank's own mean instead, with gradients W times as large for DDP to average. For
// such a weighting, use kNone.
Var clip_loss(Arg image, Arg text, Arg scale, ClipLossOptions options = {});

}  // namespace plait
