// Reads --export and --like.
#pragma once

#include <string>
#include <vector>

#include "plait/tools/cli/options.h"

namespace plait::cli {

struct Export {
  std::string path;
  ExportOptions options;
};

absl::StatusOr<std::vector<Export>> ParseExports(const Options& options, const Graph& graph);

bool IsOnnx(const std::string& path);

}  // namespace plait::cli
