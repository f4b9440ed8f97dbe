// Plait's C++ API. Names in `plait::internal`, and members marked internal, are not part of it.
//
//   plait::Graph graph({{"dp", 2}});
//   auto x = graph.Input("x", plait::DType::kF32, {"batch", 64}, {{"dp", plait::Shard{0}}});
//   graph.Output("y", softmax(x));
//   absl::StatusOr<plait::Session> session = plait::Compile(graph);
#pragma once

#include <string>
#include <string_view>
#include <vector>

// IWYU pragma: begin_exports
#include "plait/graph/analysis/auto_shard.h"
#include "plait/graph/analysis/row_axes.h"
#include "plait/graph/batch/batcher.h"
#include "plait/graph/ir/graph.h"
#include "plait/graph/ir/param_patterns.h"
#include "plait/graph/ir/registry.h"
#include "plait/graph/params/quantize.h"
#include "plait/graph/report/report.h"
#include "plait/graph/session/session.h"
#include "plait/ops.h"
#include "plait/runtime/base/device.h"
#include "plait/runtime/base/memory_budget.h"
#include "plait/runtime/io/read_files.h"
#include "plait/runtime/observe/trace.h"
#include "plait/runtime/tensor/tensor_file.h"
#include "plait/runtime/tensor/tensor_writer.h"
#include "plait/tools/api/by_name.h"
#include "plait/tools/api/generator.h"
#include "plait/tools/api/models.h"
// IWYU pragma: end_exports

namespace plait {

std::string_view Version();

// A graph file or an ONNX model. Errors name the file.
absl::StatusOr<Graph> LoadGraph(const std::string& path);
// The file appears complete or not at all, and names the weights relative to itself. It may not
// replace those weights, or have the name of an ONNX model or of a tensor file.
absl::Status SaveGraph(const Graph& graph, const std::string& path);

// Returns the error that `Session::Save` gives for a name that promises another format than
// safetensors. A program can then refuse that name before it trains.
absl::Status CheckCheckpointName(const std::string& path);

// Saves the values that params hold, as an ONNX model's do, to a safetensors file, and has the
// graph name that instead. It replaces no file but one of its own.
absl::Status MoveValuesToWeights(Graph& graph, const std::string& path);

// LoadGraph and SaveGraph, for what such a file holds. Weights are relative to the working folder.
absl::StatusOr<Graph> ParseGraph(std::string_view text);
absl::StatusOr<std::string> FormatGraph(const Graph& graph);

// A JSON Schema for graph files, with which an editor can complete and check them.
std::string GraphSchema();

// The operators of graph files, by name.
std::vector<OperatorDescription> ListOperators();

}  // namespace plait
