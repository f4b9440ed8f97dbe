// The values of --random.
#pragma once

#include "plait/plait.h"

namespace plait::cli {

// Floats are normally distributed, and integers and bools are 0 or 1. The values depend only on the
// seed, the name and the shape.
absl::StatusOr<Tensor> RandomTensor(uint64_t seed, const Declaration& declared,
                                    const DimSizes& dims);

}  // namespace plait::cli
