#include "plait/graph/params/loss_scale.h"

#include <cmath>

#include <absl/strings/numbers.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr int kLeastExponent = -14;  // Below this, the scale would be subnormal in f16.
constexpr int kGreatestExponent = 30;
constexpr int kBitsLostAtOverflow = 4;
constexpr int kStepsToDouble = 200;

constexpr const char* kExponentKey = "plait.loss_scale_log2";
constexpr const char* kStepsKey = "plait.loss_scale_steps";

// Another device, or the observer of NaNs, may report an overflow's effects before its own kernel.
bool MayBeOverflow(const absl::Status& status) {
  return absl::IsAborted(status) || status.message().ends_with(Scaling::kOverflow);
}

}  // namespace

absl::StatusOr<LossScale> LossScale::From(const Metadata& checkpoint) {
  LossScale scale;
  const auto read = [&](const char* key, int& number, int least, int most) {
    const auto text = checkpoint.find(key);
    if (text == checkpoint.end() ||
        (absl::SimpleAtoi(text->second, &number) && number >= least && number <= most)) {
      return absl::OkStatus();
    }
    return BadInput("its ", key, " is \"", text->second, "\" (valid: ", least, " to ", most, ")");
  };
  ABSL_RETURN_IF_ERROR(read(kExponentKey, scale.exponent_, kLeastExponent, kGreatestExponent));
  ABSL_RETURN_IF_ERROR(read(kStepsKey, scale.steps_, 0, kStepsToDouble - 1));
  return scale;
}

void LossScale::SaveTo(Metadata& checkpoint) const {
  if (*this == LossScale()) return;
  checkpoint[kExponentKey] = absl::StrCat(exponent_);
  checkpoint[kStepsKey] = absl::StrCat(steps_);
}

absl::Status LossScale::Search(bool updates, absl::FunctionRef<absl::Status(Scaling)> run) {
  for (int exponent = exponent_; exponent >= kLeastExponent; exponent -= kBitsLostAtOverflow) {
    absl::Status status = run({std::ldexp(1.0F, exponent), 1});
    if (status.ok()) {
      steps_ = exponent == exponent_ ? (steps_ + 1) % kStepsToDouble : 1;
      exponent_ = steps_ == 0 && exponent < kGreatestExponent ? exponent + 1 : exponent;
    }
    if (!MayBeOverflow(status)) return status;
    // A step that is refused even at the least scale is at fault itself, and needs no search.
    if (updates && exponent == exponent_) {
      ABSL_RETURN_IF_ERROR(run({std::ldexp(1.0F, kLeastExponent), 0}));
    }
  }
  return run({});
}

}  // namespace plait::internal
