// Running sums.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

struct CumsumOptions {
  int64_t axis = -1;
  bool reverse = false;  // The sums then start at the end of the axis.
};

// Each element becomes the sum of itself and those before it. Floats add up in f64.
Var cumsum(Arg x, CumsumOptions options = {});

}  // namespace plait
