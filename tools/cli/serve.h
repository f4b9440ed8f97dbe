// `plait serve`.
#pragma once

#include <string>

#include "plait/tools/cli/options.h"

namespace plait::cli {

absl::StatusOr<std::string> Serve(const Options& options);

}  // namespace plait::cli
