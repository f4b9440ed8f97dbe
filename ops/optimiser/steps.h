// The operators that an optimiser is unfolded into. They have no gradients.
#pragma once

#include <vector>

#include "plait/graph/ir/graph.h"
#include "plait/ops/optimiser/kernels.h"

namespace plait::internal {

// The number of the step that follows `steps`. The run fails unless the other two are finite.
Var BeginStep(Var steps, Var loss, Var norm);

// One param's step, which is done where its gradient lies. It has the kernel's operands.
std::vector<Var> Descend(const DescentKernel& kernel, const std::vector<Var>& inputs);

// The sum of the squares of all their elements, in f32. They must be sharded over the same mesh
// axes, and the sum is partial over those.
Var SumOfSquares(const std::vector<Var>& vars);

}  // namespace plait::internal
