#include "plait/runtime/exec/comp_nodes.h"

#include <unistd.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/machine.h"

namespace plait {
namespace internal {
namespace {

const absl::StatusOr<Gpus::Inventory>& KnownGpus() {
  static const auto kGpus = []() -> absl::StatusOr<Gpus::Inventory> {
    if constexpr (kBuiltWithCuda) return Gpus::TakeInventory();
    constexpr std::string_view kWhy = "this Plait was built without CUDA";
    return HasGpuDeviceFile() ? absl::UnavailableError(kWhy) : absl::NotFoundError(kWhy);
  }();
  return kGpus;
}

}  // namespace

absl::StatusOr<DeviceInfo> Describe(Device device) {
  if (!device.is_gpu()) {
    static const DeviceInfo kCpu = cpu::DescribeMachine();
    return kCpu;
  }
  const std::string refusal = device.name() + " cannot be used";
  const absl::StatusOr<Gpus::Inventory>& gpus = KnownGpus();
  if (!gpus.ok()) return Annotate(refusal, absl::UnavailableError(gpus.status().message()));
  if (device.gpu < Count(*gpus)) return Annotate(refusal, (*gpus)[device.gpu]);
  return BadInput(refusal, ": the last GPU of this machine is ", Device{Count(*gpus) - 1}.name());
}

bool HasGpuDeviceFile() { return access("/dev/nvidiactl", F_OK) == 0; }

absl::StatusOr<Memory> CompNodes::Allocate(Device device, int64_t bytes) const {
  return device.is_gpu() ? gpus->Allocate(device, bytes) : AllocateHost(bytes);
}

}  // namespace internal

std::vector<DeviceInfo> AvailableDevices() {
  std::vector<DeviceInfo> usable = {*internal::Describe({})};
  for (const auto& gpu : internal::KnownGpus().value_or(internal::Gpus::Inventory())) {
    if (gpu.ok()) usable.push_back(*gpu);
  }
  return usable;
}

std::vector<std::string> UnusableGpus() {
  const auto& gpus = internal::KnownGpus();
  if (absl::IsNotFound(gpus.status())) return {};
  if (!gpus.ok()) {
    return {absl::StrCat("this machine's GPUs cannot be used: ", gpus.status().message())};
  }
  std::vector<std::string> reasons;
  for (int gpu = 0; gpu < internal::Count(*gpus); ++gpu) {
    const absl::Status status = internal::Describe({gpu}).status();
    if (!status.ok()) reasons.emplace_back(status.message());
  }
  return reasons;
}

}  // namespace plait
