// Dropout.
#pragma once

#include <cstdint>

#include "plait/graph/ir/graph.h"

namespace plait {

// In a run that updates params, each element is zeroed with probability `rate`, and the others are
// divided by 1 - rate. Any other run returns x. The mask depends only on the seed, the node's
// number among the graph's dropouts, the step, and the element's place in the whole tensor.
struct DropoutOptions {
  double rate = 0;
  int64_t seed = 0;
};
Var dropout(Arg x, DropoutOptions options);

namespace internal {

class Operator;

bool IsDropout(const Operator& op);

}  // namespace internal
}  // namespace plait
