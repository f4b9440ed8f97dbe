#pragma once

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Replaces each loop by a copy of its body for each turn, and drops what the results then do not
// need, so that a branch that is not taken may have any shapes. Other dims keep their names.
// `Specialise` starts with this.
absl::StatusOr<Program> Unroll(Program program, const DimSizes& sizes);

}  // namespace plait::internal
