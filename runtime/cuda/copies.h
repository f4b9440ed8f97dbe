// Implements the copy instructions between devices.
#pragma once

#include <span>

#include "plait/runtime/cuda/staging.h"
#include "plait/runtime/exec/gpu_transport.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal::cuda {

// Copies between two GPUs. If they are not peers, the driver takes the bytes through the host.
internal::KernelFn PeerCopy(int from_gpu, int to_gpu, const PitchedRows& rows);

// Copies between the CPU and a GPU. The thread that runs it waits until the bytes have arrived.
internal::KernelFn HostCopy(Staging& staging, cudaMemcpyKind direction, int64_t bytes);

// Performs one GPU's sends and receives of an exchange, in one call of the transport. The call goes
// on the queue of the `first` of them.
internal::KernelFn CarriedCopies(GpuTransport& transport, const Plan& plan,
                                 const Instruction& first, std::span<const Instruction> exchange);

}  // namespace plait::internal::cuda
