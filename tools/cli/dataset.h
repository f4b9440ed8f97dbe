// The files that feed a graph, and how their tensors are read: whole, or some rows at a time.
#pragma once

#include <optional>
#include <span>

#include "plait/tools/cli/batches.h"
#include "plait/tools/cli/feeds.h"

namespace plait::cli {

struct Dataset {
  // Divides the feeds into batches of `batch` rows, unless that is 0.
  static absl::StatusOr<Dataset> Of(const Graph& graph, Feeds feeds, int64_t batch, DimSizes given);

  bool IsBatched(const std::string& input) const {
    return batches && batches->batched().contains(input);
  }

  Feeds feeds;
  std::optional<Batches> batches;
  DimSizes dims;                        // These are the sizes in the first batch.
  std::optional<uint64_t> random_seed;  // It makes up the inputs that are not fed.
  std::optional<Processes> processes;   // If this is set, each reads only its own pieces.
};

// The graph must have compiled. It and the dataset must outlive the reader.
class DatasetReader {
 public:
  // Reads the inputs that cannot be read a batch at a time.
  static absl::StatusOr<DatasetReader> Open(const Graph& graph, const Dataset& dataset);

  // Returns all the inputs, of which those that are batched have just these rows.
  absl::StatusOr<TensorMap> Read(std::span<const int64_t> rows = {}) const;

 private:
  DatasetReader(const Graph& graph, const Dataset& dataset) : graph_(&graph), dataset_(&dataset) {}

  TensorParts OwnParts(const Declaration& input, const Shape& shape) const;
  absl::StatusOr<Tensor> ReadRange(const Declaration& input, int64_t begin, int64_t end,
                                   const TensorParts& parts = {}) const;
  absl::StatusOr<Tensor> ReadRows(const Declaration& input, std::span<const int64_t> rows) const;

  const Graph* graph_;
  const Dataset* dataset_;
  TensorMap held_;
};

}  // namespace plait::cli
