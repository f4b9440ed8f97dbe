// Emulates the GPUs' memory. It is protected except while work that may touch it runs, so the host,
// or a GPU that is not a peer, crashes if it tries. It starts out as NaNs.
#pragma once

#include <cstddef>
#include <span>

namespace plait::emulator {

inline constexpr int kPinned = -1;
inline constexpr int kElsewhere = -2;

// Allocates in `place`, which is a GPU or kPinned. Returns null if there is no room.
void* AllocateOn(int place, size_t bytes);
void Release(void* block);

// Returns the allocation that has this address. Its data is null if there is none.
std::span<const std::byte> AllocationAround(const void* address);

// Returns the GPU or kPinned if the bytes lie within one allocation, and otherwise kElsewhere.
int PlaceOf(const void* first, size_t bytes);

// Returns whether this is host memory that no GPU can access.
bool IsPageable(const void* address);

// Makes accessible the memory of each GPU that has a bit in `gpus`, and protects the rest.
void OpenMemoryOf(unsigned gpus);

}  // namespace plait::emulator
