// Works out what a model's params were in the framework that exported them.
#pragma once

#include <span>

#include "plait/graph/ir/graph.h"
#include "plait/ops/onnx/model.h"

namespace plait::internal::onnx {

// Marks the buffers, and gives an alias to each layer's weight whose name the exporter made up.
void AssignRoles(const Model& model, std::span<Declaration> params);

}  // namespace plait::internal::onnx
