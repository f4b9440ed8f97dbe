// Finds out how much of the machine this process may use.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "plait/runtime/base/device.h"

namespace plait::internal::cpu {

// Outputs of this size would only flush the cache, so kernels write them straight to memory.
inline constexpr int64_t kStreamingBytes = 16 << 20;

// No instruction set has more f32 values in a vector than this.
inline constexpr int64_t kMostLanes = 16;

// Returns how many of `cores` the quotas in these cgroup folders allow. It is at least 1.
int ThreadsWithin(int64_t cores, std::span<const std::string> cgroups);

// Returns whether the kernels for this processor round a multiply-add only once.
bool HasFusedMultiplyAdd();

// Describes the threads, the vector instructions and the memory that this process may use.
DeviceInfo DescribeMachine();

}  // namespace plait::internal::cpu
