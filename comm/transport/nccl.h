// Implements the GPU transport with NCCL.
#pragma once

#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "plait/runtime/exec/gpu_transport.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal {

// Loads the library and connects the GPUs, unless another session has. The functions here are
// defined only in a CUDA build.
absl::StatusOr<std::shared_ptr<GpuTransport>> OpenNccl(std::span<const Device> gpus);

// These connect the GPUs of all processes, and every process must call both. `NcclUniqueId` returns
// the id that rank 0 must share, and `JoinNccl` returns null to a process that has no GPU.
absl::StatusOr<std::string> NcclUniqueId(int rank);
absl::StatusOr<std::shared_ptr<GpuTransport>> JoinNccl(const Topology& topology,
                                                       const std::string& unique_id);

}  // namespace plait::internal
