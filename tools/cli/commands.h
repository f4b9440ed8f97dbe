// The commands. Each returns what it has to print on standard output.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "plait/tools/cli/options.h"

namespace plait::cli {

struct Result {
  std::string text;
  int exit_status = 0;
};

absl::StatusOr<Result> Execute(const Options& options);

}  // namespace plait::cli
