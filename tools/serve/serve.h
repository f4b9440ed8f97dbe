// `plait serve`: one graph behind the Open Inference Protocol. docs/serving.md is its manual.
#pragma once

#include <functional>
#include <string>

#include "plait/plait.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

// Serves until SIGTERM or SIGINT, and then finishes the requests that have begun. `announce` gets
// the URL once the graph is loaded.
absl::Status Serve(const Graph& graph, SessionOptions settings, const RunOptions& run_options,
                   const Options& options,
                   const std::function<void(const std::string& url)>& announce);

}  // namespace plait::serve
