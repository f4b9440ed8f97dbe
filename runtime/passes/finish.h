// Runs the passes from a list of instructions to a plan that can run.
#pragma once

#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Joins kernels if that is asked for, places the buffers, derives the events and verifies the plan.
absl::StatusOr<Plan> FinishPlan(PlanBuilder builder, bool join_kernels = true);

}  // namespace plait::internal
