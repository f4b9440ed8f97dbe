// Matrix products.
#pragma once

#include <optional>

#include "plait/graph/ir/graph.h"

namespace plait {

// A transpose swaps the last two axes.
struct MatMulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  // The default is the dtype of the inputs. With f32, a product of a half type is not rounded.
  std::optional<DType> dtype;
};

// The product follows NumPy's rules: leading axes broadcast, and a vector loses its axis. If the
// contracted axis is sharded, the result is partial.
Var matmul(Arg a, Arg b, MatMulOptions options = {});

}  // namespace plait
