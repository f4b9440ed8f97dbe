// Declares what an emulated instruction needs from the block that is running.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace plait::emulator {

inline constexpr int kWarpSize = 32;

// It takes each lane's operands, and leaves the lane's results among them.
using WarpInstruction = void (*)(const std::array<void*, kWarpSize>& operands);

// Waits until all the lanes have reached the same instruction, which then runs once.
void ExecuteAsWarp(WarpInstruction instruction, void* operands);

bool IsShared(const void* address, size_t bytes);

// Returns where the 128-byte swizzle puts an address of shared memory.
std::byte* SwizzledAt(uint32_t address);

// A broken rule is reported when the launch ends.
void Expect(bool rule, const char* if_broken);

}  // namespace plait::emulator
