// Converts between Plait's tensors and DLPack's.
#pragma once

#include <dlpack/dlpack.h>

#include <string>

#include "plait/runtime/tensor/tensor.h"

namespace plait {

DLDataType ToDLPack(DType dtype);

// The result shares the tensor's memory, until its deleter is called.
DLManagedTensorVersioned* ToDLPack(const Tensor& tensor);

// The result refers to the same memory, which may be on a GPU.
absl::StatusOr<Tensor> BorrowDLPack(const DLTensor& tensor);

// Returns "cpu" or "cuda:N".
absl::StatusOr<std::string> DeviceOf(const DLTensor& tensor);

}  // namespace plait
