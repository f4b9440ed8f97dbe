// Quantises the weights of a graph.
#pragma once

#include <memory>

#include "plait/graph/params/weights.h"
#include "plait/graph/target/options.h"

namespace plait {

// Returns the graph that `Compile` runs under `options.quantize`. All its params hold their values,
// so it needs no weights file, and can be saved or compiled without that option.
absl::StatusOr<Graph> Quantize(const Graph& graph, const SessionOptions& options);

namespace internal {

// Returns the program of that graph. If it is only for a plan, its new params hold no real values.
absl::StatusOr<Program> QuantizedProgram(const Graph& graph, const SessionOptions& options,
                                         bool only_for_plan = false);

// Lets a quantised session save what it would have saved without quantising. It reads the float
// weights again each time, so that they need not stay in memory.
class FloatWeights {
 public:
  // `original` is the program before quantising, with its optimisers expanded.
  static absl::StatusOr<std::shared_ptr<const FloatWeights>> Open(Program original,
                                                                  const SessionOptions& options);

  const Program& original() const { return original_; }

  // Takes the params of `quantized` and returns those of the original, both by their saved names.
  // It warns of a weight that can no longer be read, and leaves it out.
  absl::StatusOr<TensorMap> Restore(const Program& quantized, const TensorMap& params) const;

 private:
  Program original_;
  SessionOptions options_;
  ParamReader reader_;
};

}  // namespace internal
}  // namespace plait
