// The values of --random.
#pragma once

#include "plait/plait.h"

namespace plait::cli {

// Normal floats, or integers and bools of 0 and 1. They depend on the seed, the name and the
// shape alone.
absl::StatusOr<Tensor> RandomTensor(uint64_t seed, const Declaration& declared,
                                    const DimSizes& dims);

}  // namespace plait::cli
