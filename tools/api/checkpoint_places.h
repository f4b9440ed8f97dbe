// Finds the tensors of a framework's checkpoint that an exporter made a model's params from.
#pragma once

#include <string>

#include "plait/graph/ir/program.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {

// Returns the checkpoint's tensors, with the `tuned` params of the model in their places. Exporters
// rename and transpose, so a param's place is the tensor that has its original values, and names
// decide only between equal tensors. Errors name the checkpoint by `path`, and a param with
// `prefix`.
absl::StatusOr<TensorMap> PlaceInCheckpoint(const Program& model, const TensorMap& tuned,
                                            const TensorFile& checkpoint, const std::string& path,
                                            const std::string& prefix);

}  // namespace plait::internal
