// Matrix products.
#pragma once

#include "plait/graph/graph.h"

namespace plait {

// A transpose swaps the last two axes.
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};

// By NumPy's rules: leading axes broadcast, and a vector loses its axis. If the contracted axis
// is sharded, the result is partial.
Var matmul(Arg a, Arg b, MatMulOptions options = {});

}  // namespace plait
