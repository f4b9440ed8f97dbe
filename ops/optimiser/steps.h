// The operators that an optimiser expands into. They have no gradients.
#pragma once

#include <vector>

#include "plait/graph/ir/graph.h"
#include "plait/ops/optimiser/kernels.h"

namespace plait::internal {

// Returns `steps` + 1. The run fails unless the loss and the norm are finite.
Var BeginStep(Var steps, Var loss, Var norm);

// Updates one param, where its gradient is placed. The inputs and outputs are the kernel's.
std::vector<Var> Descend(const DescentKernel& kernel, const std::vector<Var>& inputs);

// Returns the sum of the squares of all elements, in f32. The vars must be sharded over the same
// mesh axes, and the sum is partial over those axes.
Var SumOfSquares(const std::vector<Var>& vars);

}  // namespace plait::internal
