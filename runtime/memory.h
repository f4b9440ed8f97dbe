// Blocks of memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

namespace plait::internal {

// Every block, and every buffer in an arena, starts on a cache line.
inline constexpr int64_t kAlignment = 64;

using Memory = std::shared_ptr<std::byte>;

// Uninitialised host memory. A large block is backed by huge pages where the system has them.
absl::StatusOr<Memory> AllocateHost(int64_t bytes);

}  // namespace plait::internal
