// Allocates the tensors that every run reads through and that live as long as their model.
#pragma once

#include "plait/runtime/tensor/tensor.h"

namespace plait::internal {

// This is `Tensor::Allocate`, except that tensors which are too small for huge pages of their own
// share them. A shared block is freed with the last of its tensors.
absl::StatusOr<Tensor> AllocateWeights(DType dtype, Shape shape);

}  // namespace plait::internal
