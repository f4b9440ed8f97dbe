// Derivatives by finite differences, with an estimate of how far they can be trusted.
#pragma once

#include <limits>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace plait::cli {

struct Estimate {
  double value = 0;
  double uncertainty = std::numeric_limits<double>::infinity();
};

// The slope of `function` at 0, whose values come with their rounding errors. It takes central
// differences with steps from 2^-4 to 2^-16, and keeps the one that rounding, curvature and kinks
// spoil least. The uncertainty is infinite if none is finite.
absl::StatusOr<Estimate> SlopeAtZero(absl::FunctionRef<absl::StatusOr<Estimate>(double)> function);

}  // namespace plait::cli
