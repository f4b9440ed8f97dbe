#include "plait/tools/cli/batches.h"

#include <algorithm>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {

absl::StatusOr<Batches> Batches::Of(const Graph& graph, int64_t size,
                                    std::map<std::string, Shape>& shapes) {
  Batches batches;
  batches.size_ = size;
  for (const Declaration& input : graph.inputs()) {
    const auto fed = shapes.find(input.name);
    if (fed == shapes.end() || input.shape.empty() || fed->second.empty()) continue;
    const Dim& first = input.shape[0];
    int64_t& rows = fed->second[0];
    if (batches.dim_.empty()) batches.dim_ = first.name;
    if (first.named() ? first.name != batches.dim_ : first.size != size || rows == size) continue;
    if (!batches.walked_.empty() && rows != batches.rows_) {
      return BadUsage("--batch: ", input.name, " has ", rows, " rows, but ", batches.walked_[0],
                      " has ", batches.rows_);
    }
    if (!first.named() && rows % size != 0) {
      return BadUsage("--batch: ", input.name, " always takes ", size,
                      " rows, which do not divide ", rows, "; give its first dim a name");
    }
    batches.walked_.push_back(input.name);
    batches.rows_ = std::exchange(rows, std::min(rows, size));
  }
  if (batches.rows_ == 0) {
    return BadUsage(
        "--batch needs an input file with rows, for an input whose first dim has a name");
  }
  for (const Declaration& input : graph.inputs()) {
    if (!shapes.contains(input.name) && !input.shape.empty() && input.shape[0].named() &&
        input.shape[0].name == batches.dim_) {
      batches.random_.push_back(input.name);
    }
  }
  return batches;
}

std::string Batches::Describe() const {
  return absl::StrCat(rows_, " rows of ", absl::StrJoin(walked_, ", "), " in ", count(),
                      count() == 1 ? " batch" : " batches");
}

absl::StatusOr<TensorMap> Batches::Take(TensorMap inputs, int64_t& row) const {
  if (row >= rows_) row = 0;  // A checkpoint may have been of other files.
  const int64_t length = std::min(size_, rows_ - row);
  for (const std::string& name : walked_) {
    ABSL_ASSIGN_OR_RETURN(inputs[name], inputs[name].Slice(0, row, row + length));
  }
  for (const std::string& name : random_) {
    ABSL_ASSIGN_OR_RETURN(inputs[name], inputs[name].Slice(0, 0, length));
  }
  row = (row + length) % rows_;
  return inputs;
}

absl::StatusOr<TensorMap> Concatenate(const std::vector<TensorMap>& batches) {
  TensorMap joined;
  for (const auto& [name, first] : batches[0]) {
    Shape shape = first.shape().empty() ? Shape(1) : first.shape();
    shape[0] = 0;
    for (const TensorMap& batch : batches) {
      const Shape& part = batch.at(name).shape();
      if (!part.empty() && !std::equal(part.begin() + 1, part.end(), shape.begin() + 1)) {
        return BadUsage(name, " (output): batches of shapes ", ToString(first.shape()), " and ",
                        ToString(part), " cannot be joined along their first axis");
      }
      shape[0] += part.empty() ? 1 : part[0];
    }
    ABSL_ASSIGN_OR_RETURN(joined[name], Tensor::Allocate(first.dtype(), shape));
    std::byte* end = joined[name].data();
    for (const TensorMap& batch : batches) {
      const Tensor& part = batch.at(name);
      end = std::copy_n(part.data(), part.size() * SizeOf(part.dtype()), end);
    }
  }
  return joined;
}

}  // namespace plait::cli
