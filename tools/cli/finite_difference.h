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

// Estimates the slope of `function` at 0. The function returns each value with its rounding error.
// This takes central differences with steps from 2^-4 to 2^-16, and keeps the one with the least
// error from rounding, curvature and kinks. The uncertainty is infinite if no difference is finite.
absl::StatusOr<Estimate> SlopeAtZero(absl::FunctionRef<absl::StatusOr<Estimate>(double)> function);

}  // namespace plait::cli
