// The steps of `plait run`: its batches, updates, log and checkpoints.
#pragma once

#include <optional>

#include "plait/tools/cli/job.h"
#include "plait/tools/cli/results.h"

namespace plait::cli {

// Returns the outputs of the last step, or of all batches if there are no updates. There are none
// if a checkpoint has done every step, or if another process writes them.
absl::StatusOr<std::optional<Results>> RunSteps(const Job& job, const Options& options,
                                                RunOptions watched);

}  // namespace plait::cli
