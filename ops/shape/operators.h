// What the files of this folder, and all_gather, share.
#pragma once

#include "plait/graph/ir/operator.h"

namespace plait::internal {

class Registry;

void RegisterReshape(Registry& registry);
void RegisterSlice(Registry& registry);

// The type of all inputs joined along `axis`, or why they cannot be.
absl::StatusOr<TensorType> Concatenation(const VarNodes& in, int64_t axis);

}  // namespace plait::internal
