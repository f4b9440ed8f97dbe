// Matrix products.
#pragma once

#include <optional>

#include "plait/graph/ir/graph.h"

namespace plait {

// A transpose swaps the last two axes.
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  std::optional<DType> dtype;  // That of the inputs, or f32 to leave a product of halves unrounded.
};

// By NumPy's rules: leading axes broadcast, and a vector loses its axis. If the contracted axis
// is sharded, the result is partial.
Var matmul(Arg a, Arg b, MatMulOptions options = {});

}  // namespace plait
