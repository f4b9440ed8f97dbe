// Whether a graph can be run on some of its rows at a time.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "plait/graph/ir/graph.h"

namespace plait {

// How an output depends on the rows of the inputs.
struct RowAxis {
  DType dtype;
  Shape shape;
  // Runs on successive rows give successive slices along this axis. Without it or `mixed_by`, the
  // output is the same whatever the rows are.
  std::optional<int> axis;
  // This names the first node after which the rows cannot be told apart, such as "loss (mean)".
  std::string mixed_by;
};

// Follows the first axis of `inputs` to each output, with the named dims at these sizes. There must
// be two rows or more. It is an error if the graph ties a named first dim of theirs to another
// size.
absl::StatusOr<std::map<std::string, RowAxis>> FindRowAxes(const Graph& graph,
                                                           const std::set<std::string>& inputs,
                                                           const DimSizes& dims);

}  // namespace plait
