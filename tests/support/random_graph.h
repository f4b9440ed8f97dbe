// Graphs of random operators, with gradients, placed at random.
#pragma once

#include "plait/plait.h"

namespace plait::test {

struct RandomGraph {
  // What it computes depends on the seed alone. The mesh has the axes "a" and "b".
  // With `longest`, one axis of the first input has up to so many elements.
  static RandomGraph On(int64_t a, int64_t b, unsigned seed, int64_t longest = 0);
  // On a mesh of 2 to 12 positions.
  static RandomGraph Split(unsigned seed) { return On(2 + seed % 3, 1 + seed / 3 % 3, seed); }
  // The same with params in place of float inputs, which optimisers train. The params "unused" and
  // "stopped" have gradients that are structurally zero.
  static RandomGraph Training(int64_t a, int64_t b, unsigned seed, int64_t longest = 0);

  Graph graph;
  TensorMap feeds;
};

// So many, unless PLAIT_RANDOM_GRAPHS says otherwise. A costly test takes a `share` of them.
unsigned RandomGraphCount(double share = 1);

}  // namespace plait::test
