// Allocates memory that a GPU can access.
#pragma once

#include <shared_mutex>

#include "plait/runtime/base/memory.h"
#include "plait/runtime/cuda/api.h"

namespace plait::internal::cuda {

absl::StatusOr<Memory> AllocateOnGpu(int gpu, int64_t bytes);

// Allocates host memory that every GPU can access at the same address, in `gpu`'s context.
absl::StatusOr<Memory> AllocatePinned(int gpu, int64_t bytes);

// Records that nobody will wait for the work on this stream. Freeing memory waits for a GPU,
// perhaps for ever, so until that work ends the blocks above are only set aside.
void Abandon(const Owned<cudaStream_t>& stream);

// Returns whether any abandoned work is still running.
bool HasAbandonedWork();

// No block is freed while this lock is held in shared mode. Freeing would wait for one half of a
// message between GPUs, and keep the other half from being launched.
std::shared_mutex& FreeingLock();

}  // namespace plait::internal::cuda
