// Orders a run with the host program's own streams.
#pragma once

#include <span>

#include "plait/runtime/base/device.h"
#include "plait/runtime/cuda/queues.h"

namespace plait::internal::cuda {

// The first queue stands between the caller's streams and the other queues, at both ends of a run.
// So a run also comes after the one before it, whichever streams that had.

// See Streams::Follow.
void FollowCallers(Queues& queues, std::span<const Device> gpus, std::span<const GpuStream> streams,
                   RunStatus& run_status);

// Orders the later work of `streams` after all the work that is on the queues.
void LeadCallers(Queues& queues, std::span<const GpuStream> streams);

}  // namespace plait::internal::cuda
