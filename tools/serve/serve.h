// `plait serve`: models behind the Open Inference Protocol. docs/serving.md is its manual.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

struct LoadedGraph {
  Graph graph;
  SessionOptions settings;
};

struct ModelSource {
  std::string name;
  // Reads the graph. For generation, it must be as `ConvertForGeneration` makes it.
  std::function<absl::StatusOr<LoadedGraph>(bool for_generation)> load;
};

// Serves until SIGTERM or SIGINT, and then finishes the requests that have begun. `announce` gets
// the URL once the models are loaded.
absl::Status Serve(const std::vector<ModelSource>& sources, const Options& options,
                   const std::function<void(const std::string& url)>& announce);

}  // namespace plait::serve
