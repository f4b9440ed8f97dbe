// What the quantising pass needs to know about matrices of weights.
#pragma once

#include "plait/ops/quantize/quantize.h"

namespace plait::internal {

// Returns the parts that `QuantizeMatrix` makes for a matrix of this shape, without their values.
absl::StatusOr<Quantized<Tensor>> AllocateQuantized(const Shape& shape, int bits);

// Returns whether two float matrices of one shape, and of any strides, have the same f32 bits.
bool AreEqualMatrices(const Tensor& a, const Tensor& b);

}  // namespace plait::internal
