#include "plait/runtime/exec/comp_nodes.h"

#include <unistd.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/machine.h"

namespace plait {
namespace internal {

absl::StatusOr<DeviceInfo> Describe(Device device) {
  if (device.is_gpu()) {
    if constexpr (kBuiltWithCuda) return Gpus::Describe(device);
    return absl::UnavailableError(
        absl::StrCat(device.name(), " cannot be used: this Plait was built without CUDA"));
  }
  static const DeviceInfo kCpu{
      "cpu", absl::StrCat(cpu::UsableThreads(), " threads, ", cpu::InstructionSet()),
      cpu::UsableMemory()};
  return kCpu;
}

bool HasGpuDeviceFile() { return access("/dev/nvidiactl", F_OK) == 0; }

absl::StatusOr<Memory> CompNodes::Allocate(Device device, int64_t bytes) const {
  return device.is_gpu() ? gpus->Allocate(device, bytes) : AllocateHost(bytes);
}

}  // namespace internal

std::vector<DeviceInfo> AvailableDevices() {
  std::vector<DeviceInfo> devices;
  if constexpr (internal::kBuiltWithCuda) devices = internal::Gpus::Available();
  devices.insert(devices.begin(), *internal::Describe({}));
  return devices;
}

std::vector<std::string> UnusableGpus() {
  if constexpr (internal::kBuiltWithCuda) return internal::Gpus::Unusable();
  if (!internal::HasGpuDeviceFile()) return {};
  return {"this machine's GPUs cannot be used: this Plait was built without CUDA"};
}

int DefaultThreads() { return internal::cpu::UsableThreads(); }

}  // namespace plait
