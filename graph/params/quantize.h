// Quantises the weights of a graph.
#pragma once

#include "plait/graph/target/options.h"

namespace plait {

// Returns the graph that `Compile` runs under `options.quantize`. All its params hold their values,
// so it needs no weights file, and can be saved or compiled without that option.
absl::StatusOr<Graph> Quantize(const Graph& graph, const SessionOptions& options);

namespace internal {

// Returns the program of that graph. If it is only for a plan, its new params hold no real values.
absl::StatusOr<Program> QuantizedProgram(const Graph& graph, const SessionOptions& options,
                                         bool only_for_plan = false);

}  // namespace internal
}  // namespace plait
