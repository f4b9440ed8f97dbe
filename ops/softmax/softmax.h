// Scaled, masked and causal softmax.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

// The last two axes hold q queries and k keys. Each value says which keys j are hidden from query
// i.
enum class Causal : uint8_t {
  kNone,
  kSquare,       // j > i, where q must equal k. A graph file writes this as `true`.
  kTopLeft,      // j > i
  kBottomRight,  // j > i + k - q
};

struct SoftmaxOptions {
  double scale = 1;
  Causal causal = Causal::kNone;
  bool empty_is_nan = false;  // If this is set, a row of -inf gives NaN, and nothing may be hidden.
};

// Normalises exp(scale * x) along the last axis. Hidden entries, and rows with nothing but hidden
// entries and -inf, are exactly 0 in both directions, even beside a NaN.
Var softmax(Arg x, SoftmaxOptions options = {});
// `mask` is bool or u8 and broadcasts to x. A nonzero element hides its entry.
Var softmax(Arg x, Arg mask, SoftmaxOptions options = {});

namespace internal {

// Builds log(softmax(x)) along an axis from simple operators, for the decompositions of losses.
Var LogSoftmax(Var x, int64_t axis);

}  // namespace internal
}  // namespace plait
