// Optimisers. Each turns a loss and some params into their updates, and adds its state to the graph
// as f32 params. It returns the norm of all their gradients, before any clipping.
#pragma once

#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

struct DescentOptions {
  double lr = 1e-3;
  double weight_decay = 0;
  bool decay_vectors = true;  // Whether params of rank 0 and 1, such as biases, decay too.
  double clip_norm = 0;       // Gradients are scaled down together to this norm. 0 is no limit.
  // Over the first steps the rate rises evenly to `lr`. With `total_steps` it then falls evenly,
  // and is 0 after that many.
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  // State lies as its param does, and is also split in this way over mesh axes that the param is
  // not.
  Placement state_placement;
};

struct SgdOptions {
  double momentum = 0;
};
Var sgd(Arg loss, const std::vector<Var>& params, DescentOptions descent, SgdOptions options = {});

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
};
Var adamw(Arg loss, const std::vector<Var>& params, DescentOptions descent,
          AdamWOptions options = {});

}  // namespace plait
