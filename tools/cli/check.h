// `plait check`. docs/debugging.md states the method and the tolerances.
#pragma once

#include <optional>

#include "plait/tools/cli/commands.h"
#include "plait/tools/cli/job.h"

namespace plait::cli {

// `tolerance` replaces the default tolerances for the comparison of the mesh with one device.
absl::StatusOr<Result> Check(const Job& job, const RunOptions& run,
                             std::optional<double> tolerance);

}  // namespace plait::cli
