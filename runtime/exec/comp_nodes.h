// Comp nodes: the devices that a plan's queues run on.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "plait/runtime/exec/gpus.h"

namespace plait::internal {

class ProcessGroup;

// Says why, if this machine or this build cannot use the device.
absl::StatusOr<DeviceInfo> Describe(Device device);

// Whether NVIDIA's kernel module offers GPUs to this process, whatever CUDA says.
bool HasGpuDeviceFile();

// One for each mesh position. Several may share a device.
struct CompNodes {
  absl::StatusOr<Memory> Allocate(int comp_node, int64_t bytes) const;

  Topology topology;
  std::shared_ptr<Gpus> gpus;           // Null if all are on the CPU.
  std::shared_ptr<ProcessGroup> group;  // Null if all are in this process.
};

}  // namespace plait::internal
