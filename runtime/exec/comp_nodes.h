// Comp nodes: the devices that a plan's queues run on.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "plait/runtime/exec/gpus.h"

namespace plait::internal {

// Says why, if this machine or this build cannot use the device.
absl::StatusOr<DeviceInfo> Describe(Device device);

// Whether NVIDIA's kernel module offers GPUs to this process, whatever CUDA says.
bool HasGpuDeviceFile();

// One for each mesh position. Several may share a device.
struct CompNodes {
  absl::StatusOr<Memory> Allocate(Device device, int64_t bytes) const;

  Topology topology;
  std::shared_ptr<Gpus> gpus;  // Null if all are on the CPU.
};

}  // namespace plait::internal
