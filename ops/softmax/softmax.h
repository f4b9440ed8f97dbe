// Scaled, masked and causal softmax.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

// With q queries and k keys as the last two axes: which keys j are hidden from query i.
enum class Causal : uint8_t {
  kNone,
  kSquare,       // j > i, and q must equal k. `true` in a graph file.
  kTopLeft,      // j > i
  kBottomRight,  // j > i + k - q
};

struct SoftmaxOptions {
  double scale = 1;
  Causal causal = Causal::kNone;
  bool empty_is_nan = false;  // Whether a row of -inf gives NaN. Nothing may then be hidden.
};

// Normalises exp(scale * x) along the last axis. Hidden entries, and rows with nothing but hidden
// entries and -inf, are exactly 0 in both directions, even beside a NaN.
Var softmax(Arg x, SoftmaxOptions options = {});
// `mask` is bool or u8 and broadcasts to x. Nonzero hides.
Var softmax(Arg x, Arg mask, SoftmaxOptions options = {});

namespace internal {

// The form that exported models spell out: softmax(scale * x + bias), in f32. The bias may be null.
struct BiasedSoftmaxOptions {
  double scale = 1;
  bool clears_nan = false;
  bool empty_is_nan = false;
};
Var BiasedSoftmax(Var x, Var bias, BiasedSoftmaxOptions options);

}  // namespace internal
}  // namespace plait
