// Recognises the exchanges that a transport can carry as one all-gather.
#pragma once

#include <span>
#include <vector>

#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Returns whether the transfers give every GPU rank one equal piece from each of the others. If so,
// each rank then has the pieces side by side in one row, in the order of the ranks. If their
// destinations are laid out in another way, the transfers are redirected to a new row, and
// `landings` gains the copies out of it. So the answer does not depend on the strides of one
// process's memory, which the other processes do not know.
bool ArrangeAllGather(PlanBuilder& plan, const Topology& topology,
                      std::span<PlanBuilder::Transfer> transfers,
                      std::vector<PlanBuilder::Transfer>& landings);

}  // namespace plait::internal
