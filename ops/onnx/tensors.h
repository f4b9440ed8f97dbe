// The tensors that a model stores, in itself or in files beside it.
#pragma once

#include <optional>
#include <string>

#include "plait/ops/onnx/model.h"
#include "plait/runtime/io/file.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait::internal::onnx {

DType DTypeOfCode(int64_t code);

// Plait has no dtype for ONNX's 4-bit integers, so the importer holds one in each i8 or u8. This
// returns that dtype if the code is one of theirs.
std::optional<DType> WideningOfCode(int64_t code);

// `model_path` is empty for a model that is in memory.
Tensor TensorOf(const StoredValue& stored, const std::string& model_path);
// The same for 4-bit integers.
Tensor WidenedTensorOf(const StoredValue& stored, DType dtype, const std::string& model_path);

// Each row of dense bytes holds fields of `bits`, the lowest first. This returns the first `count`
// fields of each row, one to a byte.
Tensor FieldsOf(const Tensor& rows, int bits, int64_t count);

// Returns a tensor whose memory is the stored bytes, whatever their type.
Tensor BytesOf(const StoredValue& stored, const std::string& model_path);

// Reads a file from its start.
ByteSource BytesFrom(std::shared_ptr<const InputFile> file);

}  // namespace plait::internal::onnx
