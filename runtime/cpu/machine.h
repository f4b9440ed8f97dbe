// Finds out how much of the machine this process may use.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace plait::internal::cpu {

// Outputs of this size would only flush the cache, so kernels write them straight to memory.
inline constexpr int64_t kStreamingBytes = 16 << 20;

// No instruction set has more f32 values in a vector than this.
inline constexpr int64_t kMostLanes = 16;

// Returns how many threads the affinity mask and the cgroup's quota allow.
int UsableThreads();
// Returns how many of `cores` the quotas in these cgroup folders allow. It is at least 1.
int ThreadsWithin(int64_t cores, std::span<const std::string> cgroups);

// Returns the machine's memory, or the cgroup's limit if that is lower.
int64_t UsableMemory();

// Returns the name of the vector instruction set that the kernels use on this machine.
std::string_view InstructionSet();

}  // namespace plait::internal::cpu
