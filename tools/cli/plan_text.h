// A plan, as `plait plan` prints it for people.
#pragma once

#include <string>

#include "plait/tools/cli/job.h"

namespace plait::cli {

std::string PlanText(const PlanReport& report, const Job& job);

}  // namespace plait::cli
