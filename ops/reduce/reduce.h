// Reductions.
#pragma once

#include <optional>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

// The axes to reduce: all by default, or a list such as {0, -1}. None is `std::vector<int64_t>()`.
struct Axes : std::optional<std::vector<int64_t>> {
  using optional::optional;
  Axes(std::initializer_list<int64_t> axes) : optional(axes) {}
};

struct ReduceOptions {
  Axes axes;
  bool keepdims = false;
  std::optional<DType> dtype;  // By default that of x; i64 for a sum of integers.
};

// Over a sharded axis, these two move no data and give a partial result. Their error does not
// grow with the count.
Var sum(Arg x, ReduceOptions options = {});
Var mean(Arg x, ReduceOptions options = {});

// Ties share the gradient.
Var max(Arg x, ReduceOptions options = {});

namespace internal {

// `max`, but the largest of no elements is the lowest value of the type.
Var MaxOrLowest(Var x, ReduceOptions options);

// For gradient rules: `reduced` repeated along the axes that a reduction of `like` removed.
Var Broadcast(Var reduced, Var like, const ReduceOptions& options = {});

// The gradient of an input of `shape`, from that of its broadcast form.
Var Unbroadcast(Var gradient, const Shape& shape);

}  // namespace internal
}  // namespace plait
