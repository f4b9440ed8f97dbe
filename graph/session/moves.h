// Why a plan moves the bytes that it does.
#pragma once

#include <vector>

#include "plait/graph/program.h"
#include "plait/graph/session/report.h"
#include "plait/runtime/plan.h"

namespace plait::internal {

// `plan` was scheduled from `program`.
std::vector<PlanReport::Move> MovesOf(const Program& program, const Plan& plan, const Mesh& mesh);

}  // namespace plait::internal
