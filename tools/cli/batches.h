// --batch divides the inputs along their first axis.
#pragma once

#include <map>
#include <set>
#include <string>

#include "plait/plait.h"

namespace plait::cli {

class Batches {
 public:
  using Shapes = std::map<std::string, Shape>;

  // Chooses the inputs to divide into batches, given the shapes of those that are fed.
  static absl::StatusOr<Batches> Of(const Graph& graph, int64_t size, const Shapes& fed,
                                    const DimSizes& given);

  const std::set<std::string>& batched() const { return batched_; }
  // These are the named dims along which the inputs are divided.
  const std::set<std::string>& dims() const { return dims_; }
  int64_t size() const { return size_; }
  int64_t rows() const { return rows_; }
  int64_t count() const { return (rows_ - 1) / size_ + 1; }
  std::string Describe() const;

  void CutToFirst(Shapes& fed) const;
  DimSizes WithAllRows(DimSizes sizes) const;

  // This is true if the graph takes only one row, so that each batch is a whole run of its own.
  bool single_rows() const { return fixed_ && size_ == 1; }
  // This says which axis of each output has the rows, or why their number cannot change.
  const absl::StatusOr<std::map<std::string, RowAxis>>& outputs() const { return outputs_; }

 private:
  static absl::StatusOr<Batches> Along(std::set<std::string> dims, const Graph& graph, int64_t size,
                                       const Shapes& fed, DimSizes given);

  int64_t size_ = 1;
  int64_t rows_ = 0;
  bool fixed_ = false;  // This is true if some inputs take only whole batches.
  std::set<std::string> dims_;
  std::set<std::string> batched_;
  absl::StatusOr<std::map<std::string, RowAxis>> outputs_;
};

}  // namespace plait::cli
