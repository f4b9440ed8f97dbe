// Splits sliding windows over a mesh. A position computes its own part of the result, from its own
// piece of the input and a border, or halo, that it fetches from its neighbours.
#pragma once

#include <vector>

#include "plait/graph/ir/lowering.h"
#include "plait/graph/ir/sharding_rule.h"
#include "plait/ops/conv/window.h"

namespace plait::internal::sliding {

// An operator goes forwards from a window's input to its output, or else backwards.
enum class Direction : uint8_t { kForwards, kBackwards };

// The spatial labels of a sharding rule start here, and the others are below.
inline constexpr int kFirstSpatial = 3;

// Returns the labels of the image that an operator reads. Its spatial axes may be split.
Labels SourceLabels(int batch, int channels, int rank);
// Returns the labels of a tensor whose spatial axes are whole, or are split by `FollowWindows`.
Labels OuterLabels(int first, int second, int rank);

// Splits `other`, at the far side of the window, so that each window goes with the piece of
// `source` that holds its middle.
void FollowWindows(const Window& window, Direction direction, const Distribution& source,
                   Distribution& other);

// These return [a, b, spatial...] as [a, depth, height, width, b].
Shape ChannelsLast(const Shape& entries, int64_t missing = 1);
Operand ChannelsLast(const Operand& x);
// Undoes `ChannelsLast`, for a tensor of this rank.
Operand ChannelsFirst(const Operand& x, int rank);

// What one position needs of an image. The window is relative to it and to the position's piece of
// the tensor at the far side.
struct Region {
  Operand image;  // It has its channels last.
  Window window;
};

// Returns the region of an input for each of `node.pieces()`. `other` is the distribution at the
// far side of the window.
std::vector<Region> FetchRegions(Lowering& node, int input, const Window& window,
                                 Direction direction, const Distribution& other);

}  // namespace plait::internal::sliding
