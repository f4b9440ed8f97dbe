// Normalisation over the last axis. The weights have the dtype of x, or f32. The result has the
// dtype of x.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

struct RmsNormOptions {
  double eps = 1e-5;
  bool zero_centered = false;  // If this is set, the scale is 1 + gamma, added in f32.
};

// Returns x / sqrt(mean(x^2) + eps) * gamma.
Var rms_norm(Arg x, Arg gamma, RmsNormOptions options = {});

struct LayerNormOptions {
  double eps = 1e-5;
};

// Returns (x - mean(x)) / sqrt(variance(x) + eps) * gamma + beta.
Var layer_norm(Arg x, Arg gamma, Arg beta, LayerNormOptions options = {});

}  // namespace plait
