// Chooses the factor that keeps small gradients from rounding to zero in f16.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "plait/graph/params/scaling.h"
#include "plait/runtime/tensor/tensor_writer.h"

namespace plait::internal {

// The scale is a power of two, so it changes no bit of a gradient that was in range without it.
class LossScale {
 public:
  // A checkpoint without a scale gives the initial one.
  static absl::StatusOr<LossScale> From(const Metadata& checkpoint);
  void SaveTo(Metadata& checkpoint) const;

  // Calls `run` at lower and lower scales until nothing overflows, and keeps the scale for the next
  // step. If no scale helps, it runs unscaled. The status is that of the last call.
  absl::Status Search(bool updates, absl::FunctionRef<absl::Status(Scaling)> run);

  bool operator==(const LossScale&) const = default;

 private:
  int exponent_ = 15;  // This is the largest power of two in f16, which the loss itself may be.
  int steps_ = 0;      // So many steps have succeeded since the scale last changed.
};

}  // namespace plait::internal
