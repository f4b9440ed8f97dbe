// Walking through input files along their first axis.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::cli {

class Batches {
 public:
  // Chooses the inputs to walk through, and cuts their `shapes` down to the first batch.
  static absl::StatusOr<Batches> Of(const Graph& graph, int64_t size,
                                    std::map<std::string, Shape>& shapes);

  // The named dim that they walk along, if any.
  const std::string& dim() const { return dim_; }
  int64_t count() const { return (rows_ + size_ - 1) / size_; }
  std::string Describe() const;

  // The inputs of the batch that starts at `row`, which moves on, and back to 0 after the last.
  absl::StatusOr<TensorMap> Take(TensorMap inputs, int64_t& row) const;

 private:
  int64_t size_ = 1;
  int64_t rows_ = 0;
  std::string dim_;
  std::vector<std::string> walked_;
  std::vector<std::string> random_;  // They have the dim too, but only one batch of it.
};

// The outputs of all batches, each joined along its first axis. Scalars become a vector.
absl::StatusOr<TensorMap> Concatenate(const std::vector<TensorMap>& batches);

}  // namespace plait::cli
