// The instructions of a reduction on one comp node, for any operator that needs one.
#pragma once

#include <bitset>

#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

using AxisSet = std::bitset<kMaxRank>;

// Folds `axes` of `given` into `result`, which is dense and has as many elements as are left.
void EmitReduction(PlanBuilder& plan, ReduceKernel kernel, const Operand& given, AxisSet axes,
                   const Operand& result);

}  // namespace plait::internal
