// Builds graphs for a program that learns its operators as it runs, such as a binding for another
// language.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/ops/elementwise/elementwise.h"

namespace plait {

// Adds a node of the operator that graph files call `op`, and returns its outputs. `attributes` is
// a JSON object, written as in a graph file. An elementwise operator takes numbers as its builder
// function does, and for any other operator a number is an f32 or i64 scalar.
absl::StatusOr<std::vector<Var>> AddOperator(Graph& graph, std::string_view op,
                                             std::span<const ArgOrNumber> inputs,
                                             std::string_view attributes, SourceLocation where);

// Calls `build`, which adds to the graph. If it fails or makes a mistake, this removes the vars and
// the nodes that it added, and returns the error that `Compile` would have reported.
absl::Status TryBuilding(Graph& graph, absl::FunctionRef<absl::Status()> build);

}  // namespace plait
