#include "plait/tools/cli/non_finite.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <absl/status/status_macros.h>

namespace plait::cli {
namespace {

// Returns the index of the first such element. Rounding to `dtype` may be what makes an infinity.
absl::StatusOr<std::optional<int64_t>> Find(NonFinite kind, const Tensor& tensor, DType dtype) {
  if (!IsFloat(dtype)) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const Tensor rounded, tensor.To(dtype));
  ABSL_ASSIGN_OR_RETURN(const Tensor widened, rounded.To(DType::kF32));
  const std::span<const float> values(widened.data<float>(), widened.size());
  const auto found = std::ranges::find_if(values, [&](float value) {
    return kind == NonFinite::kNan ? std::isnan(value) : std::isinf(value);
  });
  return found == values.end() ? std::nullopt : std::optional<int64_t>(found - values.begin());
}

absl::Status CheckOwnPiecesLack(NonFinite kind, const Job& job, const TensorMap& fed,
                                std::span<const int64_t> rows) {
  for (const Declaration& input : job.graph().inputs()) {
    const Tensor& tensor = fed.at(input.name);
    ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> found, Find(kind, tensor, input.dtype));
    if (!found) continue;
    std::string text =
        input.name + " (input) has " + (kind == NonFinite::kNan ? "a NaN" : "an infinity");
    if (!input.shape.empty()) {
      const int64_t row = *found / (tensor.size() / tensor.shape()[0]);
      absl::StrAppend(&text, " in row ", job.data().IsBatched(input.name) ? rows[row] : row);
    }
    return absl::FailedPreconditionError(text);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckInputsLack(NonFinite kind, const Job& job, const TensorMap& fed,
                             std::span<const int64_t> rows) {
  return job.Agree(CheckOwnPiecesLack(kind, job, fed, rows));
}

absl::Status CheckParamsLackNan(const Session& session) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap params, session.Params());
  for (const auto& [key, param] : params) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> found,
                          Find(NonFinite::kNan, param, param.dtype()));
    if (found) return absl::FailedPreconditionError(key + " (param) has a NaN");
  }
  return absl::OkStatus();
}

}  // namespace plait::cli
