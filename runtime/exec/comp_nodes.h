// Describes and allocates on comp nodes: the devices that a plan's queues run on.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "plait/runtime/exec/gpus.h"

namespace plait::internal {

// Returns the device's description, or why this machine or this build cannot use it.
absl::StatusOr<DeviceInfo> Describe(Device device);

// Returns whether NVIDIA's kernel module offers GPUs to this process, whatever CUDA says.
bool HasGpuDeviceFile();

// Holds a comp node for each mesh position. Several may share a device.
struct CompNodes {
  absl::StatusOr<Memory> Allocate(Device device, int64_t bytes) const;

  Topology topology;
  std::shared_ptr<Gpus> gpus;  // It is null if all the comp nodes are on the CPU.
};

}  // namespace plait::internal
