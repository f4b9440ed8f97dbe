// Convolution and pooling. As in PyTorch and ONNX, x is [batch, channels, ...] with one to three
// spatial axes. If it is split along a spatial axis, neighbours exchange only their borders.
#pragma once

#include <optional>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait {

// Each list has an entry for each spatial axis, or is empty for the default.
struct ConvOptions {
  std::vector<int64_t> strides;
  // An entry applies to both ends of its axis. A list of twice the length has the starts of all the
  // axes, and then their ends. A negative entry crops.
  std::vector<Dim> padding;
  std::vector<int64_t> dilations;
  int64_t groups = 1;
  // The default is the dtype of the inputs. With f32, a result of a half type is not rounded.
  std::optional<DType> dtype;
};

// w is [output channels, channels / groups, kernel...].
Var conv(Arg x, Arg w, ConvOptions options = {});

// Returns the gradient that `conv` would give its input, if x were that of its result. So w is
// [channels, output channels / groups, kernel...], and padding makes the result smaller. PyTorch's
// `output_padding` is an amount to subtract from the padding at the ends.
Var conv_transpose(Arg x, Arg w, ConvOptions options = {});

struct PoolOptions {
  std::vector<int64_t> kernel;
  std::vector<int64_t> strides;  // The default is the kernel.
  std::vector<Dim> padding;
  std::vector<int64_t> dilations;
  // The last window may then reach past the padding, provided that it starts before that.
  bool ceil_mode = false;
  bool count_include_pad = false;  // Only `avg_pool` reads this.
};

// The first of equal largest elements gets the whole gradient.
Var max_pool(Arg x, PoolOptions options);
Var avg_pool(Arg x, PoolOptions options);

// Returns the place in its window of each element that `max_pool` picks, in row-major order and as
// an f32. It is -1 for a window that has only padding.
Var argmax_pool(Arg x, PoolOptions options);

}  // namespace plait
