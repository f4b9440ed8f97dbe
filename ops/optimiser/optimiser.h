// Optimisers. Each turns a loss and some params into their updates, and adds its state to the graph
// as f32 params. It returns the norm of all their gradients, before any clipping.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

enum class RateSchedule : uint8_t { kLinear, kCosine };

struct DescentOptions {
  double lr = 1e-3;
  double weight_decay = 0;
  bool decay_vectors = true;  // If this is false, params of rank 0 and 1 do not decay.
  // All gradients are scaled down together to this norm. 0 means no limit.
  double clip_norm = 0;
  // The rate rises linearly to `lr` over the warm-up steps. If `total_steps` is set, the rate then
  // falls as `schedule` says, and is 0 after that many steps.
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  // The state is placed like its param. It is also split in this way over the mesh axes on which
  // the param is not sharded.
  Placement state_placement;
  RateSchedule schedule = RateSchedule::kLinear;
  // After each step, the elements of the named params are clamped to {low, high}.
  std::map<std::string, std::vector<double>> bounds;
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
