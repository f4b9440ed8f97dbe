#include "plait/tools/cli/random.h"

#include <algorithm>
#include <random>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {

absl::StatusOr<Tensor> RandomTensor(uint64_t seed, const Declaration& declared,
                                    const DimSizes& dims) {
  Shape shape;
  for (const Dim& dim : declared.shape) {
    if (dim.named() && !dims.contains(dim.name)) {
      return BadUsage(declared.name, " (input): --random needs the size of \"", dim.name,
                      "\"; use --dim ", dim.name, "=N");
    }
    shape.push_back(dim.named() ? dims.at(dim.name) : dim.size);
  }
  std::vector<uint32_t> entropy(declared.name.begin(), declared.name.end());
  entropy.insert(entropy.end(), {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)});
  std::seed_seq seeds(entropy.begin(), entropy.end());
  std::mt19937 bits(seeds);

  ABSL_ASSIGN_OR_RETURN(
      Tensor tensor, Tensor::Allocate(IsFloat(declared.dtype) ? DType::kF32 : DType::kU8, shape));
  if (IsFloat(declared.dtype)) {
    std::normal_distribution<float> normal;
    std::generate_n(tensor.data<float>(), tensor.size(), [&] { return normal(bits); });
  } else {
    std::generate_n(tensor.data<uint8_t>(), tensor.size(), [&] { return bits() & 1; });
  }
  return tensor;
}

}  // namespace plait::cli
