// Defines the GPU benchmarks. plait-bench times them, and `tools/dev gpu-report` counts their work.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::bench {

// This is the size of a case's main tensor, which is ten times an H100's L2 cache.
inline constexpr int64_t kFullBytes = 512 << 20;

struct GpuCase {
  std::string name;
  std::string work;  // The peers know the case by this name.
  DType dtype;
  std::function<absl::StatusOr<Graph>()> build;
  int64_t elements = 0;  // Its main tensor has this many.

  // A streaming case must read each input once and write each output once, in each direction.
  int64_t least_bytes = 0;
  // A case of matrix products must do this arithmetic. A whole model has neither figure.
  int64_t flops = 0;
  // The case aims for this share of a device copy's bandwidth, or of cuBLASLt's rate.
  std::optional<double> target;

  int64_t ids = 2;  // Its integer inputs are drawn below this.
  DimSizes dims;
};

// `bytes` is a power of two of at least 64 KiB. The working folder must have examples/.
std::vector<GpuCase> GpuCases(int64_t bytes);

// These are the yardsticks: one call of cudaMemcpyAsync, and one of cuBLASLt.
GpuCase DeviceCopy(int64_t bytes);
GpuCase SquareProduct(int64_t bytes, DType dtype);

// Returns the options to run on `gpu`, with random values for the params.
SessionOptions OptionsOf(const GpuCase& work, const std::string& gpu);

Shape ShapeOf(const GpuCase& work, const Declaration& operand);
int64_t ElementsOf(const Shape& shape);
absl::StatusOr<Tensor> RandomInput(const GpuCase& work, const Declaration& input);

}  // namespace plait::bench
