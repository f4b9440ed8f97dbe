// The options that change a graph: --mesh, --shard, --weights, --fetch and --dim.
#pragma once

#include "plait/plait.h"
#include "plait/tools/cli/options.h"

namespace plait::cli {

absl::Status ApplyOverrides(const Options& options, Graph& graph);

absl::StatusOr<DimSizes> ParseDims(const std::vector<std::string>& assignments);

}  // namespace plait::cli
