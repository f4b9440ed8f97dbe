// Allocates blocks of host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

namespace plait::internal {

using Memory = std::shared_ptr<std::byte>;

// Returns uninitialised host memory. A large block gets huge pages where the system has them.
absl::StatusOr<Memory> AllocateHost(int64_t bytes);

}  // namespace plait::internal
