// The passes of mixed precision. They take a specialised program whose patterns have been fused,
// and run before its gradients are built.
#pragma once

#include <absl/status/statusor.h>

#include "plait/runtime/base/dtype.h"

namespace plait::internal {

struct Program;

// Computes the products of f32 vars in the type `half`, together with their biases and activations.
// All else stays f32, and so do the inputs, the params, the results and their gradients.
absl::StatusOr<Program> Autocast(Program program, DType half);

// Where a gradient would pass through f16, multiplies its scalar by a loss scale, and divides the
// gradient by it. The scale is a new input, which graph/params/scaling.h describes.
absl::StatusOr<Program> ScaleLosses(Program program);

}  // namespace plait::internal
