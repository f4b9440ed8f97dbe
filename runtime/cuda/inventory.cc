// Finds out which GPUs this machine has, without creating a CUDA context.
#include <algorithm>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/api.h"
#include "plait/runtime/exec/comp_nodes.h"
#include "plait/runtime/exec/gpus.h"

namespace plait::internal {
namespace {

absl::StatusOr<DeviceInfo> Inspect(Device gpu) {
  constexpr int kOldestMajor = 8;
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(cuda::Check(cudaGetDeviceProperties(&properties, gpu.gpu), "inspect it"));
  const std::string description =
      absl::StrCat(properties.name, ", sm_", properties.major, properties.minor, ", ",
                   properties.multiProcessorCount, " multiprocessors");
  if (properties.major < kOldestMajor) {
    return absl::UnavailableError(absl::StrCat("it is older than sm_80 (", description, ")"));
  }
  return DeviceInfo{gpu.name(), description, static_cast<int64_t>(properties.totalGlobalMem)};
}

absl::Status WhyNoGpus(cudaError_t error) {
  absl::Status status = cuda::Check(error, "count the GPUs");
  if (error == cudaErrorNoDevice) {
    return absl::NotFoundError("this machine has no GPU, or CUDA_VISIBLE_DEVICES hides them all");
  }
  if (error != cudaErrorInsufficientDriver && error != cudaErrorStubLibrary) return status;
  int version = 0;
  if (cudaDriverGetVersion(&version) == cudaSuccess && version > 0 &&
      error != cudaErrorStubLibrary) {
    return absl::UnavailableError(
        absl::StrCat("the NVIDIA driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
                     ", and Plait needs one for CUDA ", CUDART_VERSION / 1000));
  }
  if (!HasGpuDeviceFile()) return absl::NotFoundError("this machine has no NVIDIA driver");
  return absl::UnavailableError("the NVIDIA driver's libcuda.so.1 is not on the library path");
}

}  // namespace

absl::StatusOr<Gpus::Inventory> Gpus::TakeInventory() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return WhyNoGpus(error);
  }
  Inventory gpus;
  for (int gpu = 0; gpu < count; ++gpu) gpus.push_back(Inspect({gpu}));
  return gpus;
}

bool Gpus::ArePeers(std::span<const Device> gpus) {
  return std::ranges::all_of(gpus, [&](Device a) {
    return std::ranges::all_of(gpus, [&](Device b) {
      int can = 0;
      return a == b || (cudaDeviceCanAccessPeer(&can, a.gpu, b.gpu) == cudaSuccess && can != 0);
    });
  });
}

}  // namespace plait::internal
