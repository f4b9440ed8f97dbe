// Explains why a plan moves the bytes that it does.
#pragma once

#include <vector>

#include "plait/graph/ir/program.h"
#include "plait/graph/report/report.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Returns the plan's moves. `plan` must have been scheduled from `program`.
std::vector<PlanReport::Move> TransferReport(const Program& program, const Plan& plan,
                                             const Mesh& mesh);

}  // namespace plait::internal
