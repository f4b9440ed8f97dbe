// What the files of this folder share with each other and with all_gather.
#pragma once

#include "plait/graph/ir/operator.h"

namespace plait::internal {

struct Builtins;

void RegisterReshape(Builtins& builtins);
void RegisterSlice(Builtins& builtins);

// Returns the type of the concatenation of all inputs along `axis`.
absl::StatusOr<SymbolicType> Concatenation(const ShapeContext& in, int64_t axis);

}  // namespace plait::internal
