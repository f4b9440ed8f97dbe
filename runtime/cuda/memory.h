// Memory that a GPU can reach.
#pragma once

#include <shared_mutex>

#include "plait/runtime/base/memory.h"
#include "plait/runtime/cuda/api.h"

namespace plait::internal::cuda {

absl::StatusOr<Memory> AllocateOnGpu(int gpu, int64_t bytes);

// Host memory that every GPU can reach at the same address. It counts against `gpu`'s context.
absl::StatusOr<Memory> AllocatePinned(int gpu, int64_t bytes);

// Says that nobody will wait for the work on this stream. Freeing memory waits for a GPU, perhaps
// for ever, so until that work ends the blocks above are only set aside.
void Abandon(const Owned<cudaStream_t>& stream);

// Whether such work is still under way.
bool HasAbandonedWork();

// No block is freed while this is shared. Freeing would wait for one half of a message between
// GPUs, and keep the other half from being launched.
std::shared_mutex& FreeingLock();

}  // namespace plait::internal::cuda
