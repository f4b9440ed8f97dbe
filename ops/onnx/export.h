// Writes an ONNX model again with other weights.
#pragma once

#include <string>

#include "plait/runtime/tensor/tensor.h"

namespace plait::internal::onnx {

// Copies the model at `original` to `path`, completely or not at all. The dense tensors of
// `weights` replace the initializers of their names. The copy is one file if it is under protobuf's
// limit of 2 GiB, and otherwise has its tensors in PATH.data.
absl::Status WriteModel(const std::string& original, const TensorMap& weights,
                        const std::string& path);

}  // namespace plait::internal::onnx
