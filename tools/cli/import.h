// `plait import`, which writes an ONNX model as a graph file and its weights.
#pragma once

#include <string>

#include "plait/tools/cli/options.h"

namespace plait::cli {

// Returns the names of the files, a line for each. Without --overwrite, it replaces only a graph
// file that is still as an import left it.
absl::StatusOr<std::string> Import(const Options& options);

}  // namespace plait::cli
