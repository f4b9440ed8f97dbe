// Works out what a model's params were in the framework that exported them.
#pragma once

#include "plait/graph/ir/program.h"
#include "plait/ops/onnx/model.h"

namespace plait::internal::onnx {

// Marks the buffers, and gives an alias to each layer's weight whose name the exporter made up.
// Fills in `Program::constants_from`.
void AssignRoles(const Model& model, Program& program);

}  // namespace plait::internal::onnx
