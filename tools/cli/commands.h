// The commands. Each returns what it has to print on standard output.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "plait/tools/cli/options.h"

namespace plait::cli {

absl::StatusOr<std::string> Execute(const Options& options);

}  // namespace plait::cli
