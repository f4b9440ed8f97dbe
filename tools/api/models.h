// Takes models from their files, and writes them back with their tuned weights.
#pragma once

#include <string>
#include <vector>

#include "plait/graph/ir/models.h"
#include "plait/graph/session/session.h"

namespace plait {

// This is `AddModel` for the ONNX model or the graph file at `file`, whose weights are read now.
absl::StatusOr<std::vector<Var>> AddModel(Graph& graph, const std::string& file,
                                          const std::string& name, const std::vector<Var>& inputs);

struct ExportOptions {
  std::string model;  // This is the name that `AddModel` was given. Without it, it is the graph.
  // This names the checkpoint that the model was exported from. The result has its tensors, under
  // its names and in its layouts.
  std::string like;
};

// Saves a model with the session's params, completely or not at all. A path that ends in .onnx gets
// the original ONNX model, and any other gets safetensors. A param that the graph trains must have
// exactly one place there, so a call before training shows whether a later one will be refused.
absl::Status ExportModel(const Session& session, const std::string& path,
                         const ExportOptions& options = {});

}  // namespace plait
