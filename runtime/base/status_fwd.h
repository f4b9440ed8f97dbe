// Declares statuses for the headers that CUDA sources include, since nvcc must not parse Abseil.
#pragma once

#include <absl/base/config.h>

namespace absl {
ABSL_NAMESPACE_BEGIN
class Status;
template <class T>
class StatusOr;
ABSL_NAMESPACE_END
}  // namespace absl
