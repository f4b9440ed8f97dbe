// The instructions of a reduction on one comp node, for any operator that needs one.
#pragma once

#include <bitset>

#include "plait/graph/ir/relay.h"
#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

using AxisSet = std::bitset<kMaxRank>;

// Folds `axes` of `given` into `result`, which is dense and has as many elements as are left.
void EmitReduction(PlanBuilder& plan, ReduceKernel kernel, const Operand& given, AxisSet axes,
                   const Operand& result);

// Adds one piece of a running sum, which is divided when it is finished. The pieces follow each
// other along the first of `axes`.
void EmitSum(PlanBuilder& plan, const Operand& x, AxisSet axes, const Operand& result, Relay& relay,
             double divisor = 1);

}  // namespace plait::internal
