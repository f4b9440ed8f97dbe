#include "plait/runtime/comp_node.h"

#include <array>

#include "plait/runtime/cpu/machine.h"
#include "plait/runtime/status.h"

namespace plait {
namespace internal {
namespace {

const DeviceInfo& Cpu() {
  static const DeviceInfo kCpu{
      "cpu", absl::StrCat(cpu::UsableThreads(), " threads, ", cpu::InstructionSet()),
      cpu::UsableMemory()};
  return kCpu;
}

class CpuCompNode final : public CompNode {
 public:
  const DeviceInfo& device() const override { return Cpu(); }

  absl::StatusOr<Memory> Allocate(int64_t bytes) const override { return AllocateHost(bytes); }

  absl::StatusOr<Routine> PrepareLaunch(const Kernel& kernel,
                                        const Signature& signature) const override {
    return kernel.ForCpu(signature);
  }

  absl::StatusOr<Routine> PrepareCopy(const CompNode& /*source*/,
                                      const Signature& signature) const override {
    return ConvertKernel::ForCpu(signature);
  }
};

}  // namespace

absl::StatusOr<std::shared_ptr<const CompNode>> OpenCompNode(std::string_view device) {
  if (device == "cpu") return std::make_shared<const CpuCompNode>();
  if (device.starts_with("cuda")) {
    return BadInput("device \"", device, "\" cannot be used: this build has no CUDA back end");
  }
  return UnknownName("device", device, std::array<std::string_view, 1>{"cpu"});
}

}  // namespace internal

std::vector<DeviceInfo> AvailableDevices() { return {internal::Cpu()}; }

int DefaultThreads() { return internal::cpu::UsableThreads(); }

}  // namespace plait
