// NCCL as a transport.
#pragma once

#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "plait/runtime/exec/gpu_transport.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal {

// Loads the library and connects the GPUs, unless another session has. These are defined only in a
// CUDA build.
absl::StatusOr<std::shared_ptr<GpuTransport>> OpenNccl(std::span<const Device> gpus);

// The same for the GPUs of all processes, each of which must call both. The first gives what all
// need to meet, and the second returns null to one that has no GPU.
absl::StatusOr<std::string> NcclUniqueId(int rank);
absl::StatusOr<std::shared_ptr<GpuTransport>> JoinNccl(const Topology& topology,
                                                       const std::string& unique_id);

}  // namespace plait::internal
