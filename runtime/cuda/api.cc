#include "plait/runtime/cuda/api.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "plait/runtime/library.h"
#include "plait/runtime/status.h"

namespace plait::internal::cuda {
namespace {

struct DriverLibrary {
  Library library{"libcuda.so.1", "cuDevicePrimaryCtxRetain"};
  PLAIT_LIBRARY_FUNCTION(cuCtxPopCurrent_v2);
  PLAIT_LIBRARY_FUNCTION(cuCtxPushCurrent_v2);
  PLAIT_LIBRARY_FUNCTION(cuDeviceGet);
  PLAIT_LIBRARY_FUNCTION(cuDevicePrimaryCtxRetain);
};

const DriverLibrary& Driver() {
  static const DriverLibrary& library = *new DriverLibrary;
  return library;
}

// The driver and the runtime number their errors alike.
absl::Status CheckDriver(CUresult result) {
  return Check(static_cast<cudaError_t>(result), "use the GPU");
}

// The context that the runtime uses, in every library of the process. It is kept for good.
absl::StatusOr<CUcontext> PrimaryContext(int gpu) {
  static std::array<std::atomic<CUcontext>, 256> contexts;
  CUcontext context = contexts.at(gpu);
  if (context != nullptr) return context;
  ABSL_RETURN_IF_ERROR(Driver().library.status());
  CUdevice device = 0;
  ABSL_RETURN_IF_ERROR(CheckDriver(Driver().cuDeviceGet(&device, gpu)));
  ABSL_RETURN_IF_ERROR(CheckDriver(Driver().cuDevicePrimaryCtxRetain(&context, device)));
  return contexts[gpu] = context;
}

}  // namespace

absl::Status Check(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // The host program would take it for its own.
  constexpr std::array kLasting = {cudaErrorIllegalAddress,     cudaErrorMisalignedAddress,
                                   cudaErrorIllegalInstruction, cudaErrorLaunchFailure,
                                   cudaErrorLaunchTimeout,      cudaErrorECCUncorrectable};
  const bool lasts = std::ranges::count(kLasting, error) > 0;
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kUnavailable,
          absl::StrCat("cannot ", action, ": ", cudaGetErrorString(error), " (",
                       cudaGetErrorName(error), ")",
                       lasts ? "; the GPU is lost until this process restarts" : "")};
}

DeviceGuard::DeviceGuard(int gpu) {
  const absl::StatusOr<CUcontext> context = PrimaryContext(gpu);
  status_ = context.ok() ? CheckDriver(Driver().cuCtxPushCurrent_v2(*context)) : context.status();
}

DeviceGuard::~DeviceGuard() {
  CUcontext popped = nullptr;
  if (status_.ok()) Driver().cuCtxPopCurrent_v2(&popped);
}

absl::StatusOr<Owned<cudaStream_t>> NewStream(int gpu, bool urgent) {
  const DeviceGuard guard(gpu);
  ABSL_RETURN_IF_ERROR(guard.status());
  cudaStream_t stream = nullptr;
  ABSL_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0),
            "make a stream"));
  return Owned<cudaStream_t>(stream, {gpu});
}

absl::StatusOr<Owned<cudaEvent_t>> NewEvent(int gpu) {
  const DeviceGuard guard(gpu);
  cudaEvent_t event = nullptr;
  ABSL_RETURN_IF_ERROR(
      Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event"));
  return Owned<cudaEvent_t>(event, {gpu});
}

bool Poll(absl::FunctionRef<bool()> done, std::chrono::nanoseconds patience) {
  constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(1);
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (waited >= patience) return false;
    if (waited > 4 * kLongestNap) std::this_thread::sleep_for(std::min(waited / 128, kLongestNap));
  }
  return true;
}

}  // namespace plait::internal::cuda
