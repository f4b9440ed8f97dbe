// Declares what the tests of the CUDA back end share. They run on real GPUs and on emulated ones.
#pragma once

#include <array>

#include "plait/tests/support/checks.h"

namespace plait::test {

inline constexpr std::array kFloatTypes = {DType::kF32, DType::kF16, DType::kBF16};

// Returns up to `most` GPUs. It skips the test if there is none, so call it outside any assertion.
std::vector<std::string> SomeGpus(size_t most = 1);

// Returns a tensor for each input of the graph: floats from -2 to 2, or else 0 or 1.
TensorMap RandomFeeds(const Graph& graph, unsigned seed = 0, const DimSizes& dims = {});

TensorMap RunOn(const SessionOptions& options, const Graph& graph, const TensorMap& feeds);

// Checks every output against that of the CPU, which other tests hold to the references.
void CheckLikeCpu(const TensorMap& got, const Graph& graph, const TensorMap& feeds,
                  double tolerance = 3e-6);

bool SameBits(const TensorMap& a, const TensorMap& b);

// Returns a graph that runs nearly every kernel and collective, forward and backward.
Graph TrainingStep(int64_t positions);

// Returns two layers that AdamW trains, with their "rows" of data split over the positions.
Graph Regression(int64_t positions);

}  // namespace plait::test
