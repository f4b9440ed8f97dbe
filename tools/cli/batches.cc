#include "plait/tools/cli/batches.h"

#include <algorithm>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {

absl::StatusOr<Batches> Batches::Of(const Graph& graph, int64_t size, const Shapes& fed,
                                    const DimSizes& given) {
  // Of the named dims that inputs start with, these hold the first and all that are as long.
  std::set<std::string> first;
  std::set<std::string> alike;
  bool other_lengths = false;
  int64_t rows = 0;
  for (const Declaration& input : graph.inputs()) {
    const auto shape = fed.find(input.name);
    if (shape == fed.end() || shape->second.empty()) continue;
    if (input.shape.empty() || !input.shape[0].named()) continue;
    if (first.empty()) {
      first = {input.shape[0].name};
      rows = shape->second[0];
    }
    if (shape->second[0] == rows) alike.insert(input.shape[0].name);
    other_lengths |= shape->second[0] != rows;
  }

  // Exporters often give each input's batch a name of its own, or none. That shows when the graph
  // cannot take another size for the first alone.
  ABSL_ASSIGN_OR_RETURN(Batches batches, Along(first, graph, size, fed, given));
  if (alike != first && (batches.fixed_ || !batches.outputs_.ok())) {
    ABSL_ASSIGN_OR_RETURN(batches, Along(alike, graph, size, fed, given));
  }
  if (batches.outputs_.ok() || batches.count() == 1 || batches.single_rows()) return batches;

  // A graph that is made for just this many rows can still train on whole batches. One row would
  // pass for any number, by broadcasting.
  batches.outputs_ =
      BadUsage("--batch: the graph does not take any number of rows of ",
               absl::StrJoin(batches.batched_, ", "), ": ", batches.outputs_.status().message());
  if (size > 1 && batches.rows_ % size == 0 && !other_lengths) return batches;
  return batches.outputs_.status();
}

absl::StatusOr<Batches> Batches::Along(std::set<std::string> dims, const Graph& graph, int64_t size,
                                       const Shapes& fed, DimSizes given) {
  Batches batches;
  batches.size_ = size;
  batches.dims_ = std::move(dims);
  std::string leader;
  for (const Declaration& input : graph.inputs()) {
    if (input.shape.empty()) continue;
    const Dim& first = input.shape[0];
    const auto shape = fed.find(input.name);
    if (batches.dims_.contains(first.name)) batches.batched_.insert(input.name);
    if (shape == fed.end() || shape->second.empty()) continue;
    const int64_t rows = shape->second[0];
    if (!first.named() && first.size == size && rows != size) {
      if (rows % size != 0) {
        return BadUsage("--batch: ", input.name, " always takes ", size,
                        " rows, which do not divide ", rows, "; give its first dim a name");
      }
      batches.fixed_ = true;
      batches.batched_.insert(input.name);
    }
    if (!batches.batched_.contains(input.name)) continue;
    if (!leader.empty() && rows != batches.rows_) {
      return BadUsage("--batch: ", input.name, " has ", rows, " rows, but ", leader, " has ",
                      batches.rows_);
    }
    leader = input.name;
    batches.rows_ = rows;
  }
  if (batches.rows_ == 0) {
    return BadUsage(
        "--batch needs an input file with rows, for an input whose first dim has a name");
  }

  Shapes cut = fed;
  batches.CutToFirst(cut);
  const absl::StatusOr<DimSizes> sizes = graph.InferDims(cut, std::move(given));
  if (!sizes.ok()) return BadUsage("--batch: ", sizes.status().message());
  batches.outputs_ =
      FindRowAxes(graph, batches.batched_, batches.fixed_ ? *sizes : batches.WithAllRows(*sizes));
  return batches;
}

std::string Batches::Describe() const {
  return absl::StrCat(rows_, " rows of ", absl::StrJoin(batched_, ", "), " in ", count(),
                      count() == 1 ? " batch" : " batches");
}

void Batches::CutToFirst(Shapes& fed) const {
  for (auto& [name, shape] : fed) {
    if (batched_.contains(name) && !shape.empty()) shape[0] = std::min(rows_, size_);
  }
}

DimSizes Batches::WithAllRows(DimSizes sizes) const {
  for (const std::string& dim : dims_) sizes[dim] = rows_;
  return sizes;
}

}  // namespace plait::cli
