#include "plait/tools/cli/dataset.h"

#include <algorithm>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/job.h"
#include "plait/tools/cli/random.h"

namespace plait::cli {

absl::StatusOr<Dataset> Dataset::Of(const Graph& graph, Feeds feeds, int64_t batch,
                                    DimSizes given) {
  Dataset dataset{std::move(feeds)};
  Batches::Shapes shapes;
  for (const auto& [name, feed] : dataset.feeds) {
    ABSL_ASSIGN_OR_RETURN(shapes[name], feed.file->ShapeOf(feed.tensor));
  }
  if (batch > 0) {
    ABSL_ASSIGN_OR_RETURN(dataset.batches, Batches::Of(graph, batch, shapes, given));
    dataset.batches->CutToFirst(shapes);
  }
  ABSL_ASSIGN_OR_RETURN(dataset.dims, graph.InferDims(shapes, std::move(given)));
  return dataset;
}

absl::StatusOr<DatasetReader> DatasetReader::Open(const Graph& graph, const Dataset& dataset) {
  DatasetReader reader(graph, dataset);
  const DimSizes dims = dataset.batches ? dataset.batches->WithAllRows(dataset.dims) : dataset.dims;
  for (const Declaration& input : graph.inputs()) {
    if (const auto feed = dataset.feeds.find(input.name); feed != dataset.feeds.end()) {
      const auto& [file, tensor, path] = feed->second;
      const bool batched = dataset.IsBatched(input.name);
      if (batched && file->IsSeekable(tensor)) continue;
      ABSL_ASSIGN_OR_RETURN(const Shape shape, file->ShapeOf(tensor));
      ABSL_ASSIGN_OR_RETURN(
          reader.held_[input.name],
          file->Read(tensor, batched ? TensorParts() : reader.OwnParts(input, shape)));
    } else if (dataset.random_seed) {
      ABSL_ASSIGN_OR_RETURN(reader.held_[input.name],
                            RandomTensor(*dataset.random_seed, input, dims));
    } else {
      return BadUsage(input.name, " (input): it is not fed; use -i FILE, -i ", input.name,
                      "=FILE or --random SEED");
    }
  }
  return reader;
}

absl::StatusOr<TensorMap> DatasetReader::Read(std::span<const int64_t> rows) const {
  TensorMap inputs = held_;
  for (const Declaration& input : graph_->inputs()) {
    if (!dataset_->IsBatched(input.name)) continue;
    ABSL_ASSIGN_OR_RETURN(inputs[input.name], ReadRows(input, rows));
  }
  return inputs;
}

TensorParts DatasetReader::OwnParts(const Declaration& input, const Shape& shape) const {
  if (!dataset_->processes) return std::nullopt;
  return dataset_->processes->PartsOf(graph_->mesh(), input.placement, shape);
}

absl::StatusOr<Tensor> DatasetReader::ReadRange(const Declaration& input, int64_t begin,
                                                int64_t end, const TensorParts& parts) const {
  if (const auto whole = held_.find(input.name); whole != held_.end()) {
    return whole->second.Slice(0, begin, end);
  }
  const Feed& feed = dataset_->feeds.at(input.name);
  return feed.file->ReadRows(feed.tensor, begin, end, parts);
}

absl::StatusOr<Tensor> DatasetReader::ReadRows(const Declaration& input,
                                               std::span<const int64_t> rows) const {
  ABSL_ASSIGN_OR_RETURN(const Tensor none, ReadRange(input, 0, 0));
  Shape shape = none.shape();
  shape[0] = std::ssize(rows);
  const TensorParts parts = OwnParts(input, shape);
  const auto jumps = [](int64_t row, int64_t next) { return next != row + 1; };
  if (std::ranges::adjacent_find(rows, jumps) == rows.end()) {
    return ReadRange(input, rows.front(), rows.back() + 1, parts);
  }

  ABSL_ASSIGN_OR_RETURN(Tensor batch, Tensor::Allocate(none.dtype(), shape));
  const int64_t row_bytes = batch.size() / shape[0] * SizeOf(batch.dtype());
  for (int64_t i = 0; i < shape[0]; ++i) {
    std::byte* const to = batch.data() + i * row_bytes;
    const auto has_row = [i](const auto& box) {
      return i >= box.begin[0] && i < box.begin[0] + box.shape[0];
    };
    if (parts && std::ranges::none_of(*parts, has_row)) {
      std::fill_n(to, row_bytes, std::byte());
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const Tensor row, ReadRange(input, rows[i], rows[i] + 1));
    ABSL_ASSIGN_OR_RETURN(const Tensor dense, row.To(row.dtype()));
    std::copy_n(dense.data(), row_bytes, to);
  }
  return batch;
}

}  // namespace plait::cli
