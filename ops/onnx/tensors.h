// The tensors that a model stores, in itself or in files beside it.
#pragma once

#include <string>

#include "plait/ops/onnx/model.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait::internal::onnx {

DType DTypeOfCode(int64_t code);

// `model_path` is empty for a model that is in memory.
Tensor TensorOf(const StoredValue& stored, const std::string& model_path);

}  // namespace plait::internal::onnx
