// The sum, and the options of all reductions.
#pragma once

#include <optional>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

// By default all axes are reduced. A list such as {0, -1} names some, and `std::vector<int64_t>()`
// names none.
struct Axes : std::optional<std::vector<int64_t>> {
  using optional::optional;
  Axes(std::initializer_list<int64_t> axes) : optional(axes) {}
};

struct ReduceOptions {
  Axes axes;
  bool keepdims = false;
  std::optional<DType> dtype;  // The default is the dtype of x, or i64 for a sum of integers.
};

// A sum over a sharded axis moves no data and gives a partial result. Its rounding error does not
// grow with the number of terms.
Var sum(Arg x, ReduceOptions options = {});

namespace internal {

// Repeats `reduced` along the axes that a reduction of `like` removed.
Var Broadcast(Var reduced, Var like, const ReduceOptions& options = {});

// Sums the gradient of a broadcast input back to that input's `shape`.
Var Unbroadcast(Var gradient, const Shape& shape);

}  // namespace internal
}  // namespace plait
