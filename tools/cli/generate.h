// `plait generate`.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "plait/tools/cli/options.h"

namespace plait::cli {

// Unless JSON is asked for, this prints each token as it comes, and returns what follows them.
absl::StatusOr<std::string> Generate(const Options& options, const RunOptions& run);

}  // namespace plait::cli
