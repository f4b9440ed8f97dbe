// For headers that CUDA sources include. They may name statuses, but nvcc must not parse Abseil.
#pragma once

#include <absl/base/config.h>

namespace absl {
ABSL_NAMESPACE_BEGIN
class Status;
template <class T>
class StatusOr;
ABSL_NAMESPACE_END
}  // namespace absl
