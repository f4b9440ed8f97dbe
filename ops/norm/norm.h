// Normalisation over the last axis. Weights have the dtype of x, or f32; the result has that of x.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

struct RmsNormOptions {
  double eps = 1e-5;
  bool zero_centered = false;  // Scale by 1 + gamma, added in f32.
};

// x / sqrt(mean(x^2) + eps) * gamma.
Var rms_norm(Arg x, Arg gamma, RmsNormOptions options = {});

struct LayerNormOptions {
  double eps = 1e-5;
};

// (x - mean(x)) / sqrt(variance(x) + eps) * gamma + beta.
Var layer_norm(Arg x, Arg gamma, Arg beta, LayerNormOptions options = {});

}  // namespace plait
