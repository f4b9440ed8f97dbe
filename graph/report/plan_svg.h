// Draws a plan.
#pragma once

#include <string>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Returns an SVG picture with a lane for each queue, wrapped like a musical score. Each kernel or
// copy takes one column, the earliest that its waits allow. The size is bounded: a caption says
// what is left out.
std::string RenderPlanSvg(const Plan& plan);

}  // namespace plait::internal
