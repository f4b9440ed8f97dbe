// Finds the NaN or the infinity that a step was given.
#pragma once

#include <cstdint>
#include <span>

#include "plait/tools/cli/job.h"

namespace plait::cli {

enum class NonFinite : uint8_t { kNan, kInfinity };

// The error, which all processes get, names the first input that has such an element, and its row
// in the file. The batched inputs were fed these `rows`.
absl::Status CheckInputsLack(NonFinite kind, const Job& job, const TensorMap& fed,
                             std::span<const int64_t> rows);

absl::Status CheckParamsLackNan(const Session& session);

}  // namespace plait::cli
