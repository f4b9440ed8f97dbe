// Lets a quantised session save what it would have saved without quantising.
#pragma once

#include <memory>

#include "plait/graph/params/weights.h"

namespace plait::internal {

// Reads the float weights again for each save, so that they need not stay in memory.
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

}  // namespace plait::internal
