#include "plait/tools/cli/finite_difference.h"

#include <cmath>
#include <vector>

#include <absl/status/status_macros.h>

namespace plait::cli {

absl::StatusOr<Estimate> SlopeAtZero(absl::FunctionRef<absl::StatusOr<Estimate>(double)> function) {
  struct Difference {
    double slope;
    double bend;  // This is half the change of slope from left to right.
    double rounding;
  };
  ABSL_ASSIGN_OR_RETURN(const Estimate middle, function(0));
  std::vector<Difference> differences;
  for (int exponent = -4; exponent >= -16; exponent -= 2) {
    const double step = std::ldexp(1, exponent);
    ABSL_ASSIGN_OR_RETURN(const Estimate right, function(step));
    ABSL_ASSIGN_OR_RETURN(const Estimate left, function(-step));
    differences.push_back({(right.value - left.value) / (2 * step),
                           (right.value + left.value - 2 * middle.value) / (2 * step),
                           (right.uncertainty + left.uncertainty) / (2 * step)});
  }

  Estimate best;
  for (size_t i = 1; i < differences.size(); ++i) {
    const Difference& wide = differences[i - 1];
    const Difference& narrow = differences[i];
    // The bend of a smooth function shrinks with the step, and that of a kink stays.
    const double kink = std::abs(4 * narrow.bend - wide.bend) / 3;
    const double uncertainty = std::abs(wide.slope - narrow.slope) + kink + narrow.rounding;
    if (uncertainty < best.uncertainty) best = {narrow.slope, uncertainty};
  }
  return best;
}

}  // namespace plait::cli
