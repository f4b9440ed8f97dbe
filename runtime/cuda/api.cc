#include "plait/runtime/cuda/api.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "plait/runtime/base/library.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {
namespace {

struct DriverLibrary {
  Library library{"libcuda.so.1", "cuDevicePrimaryCtxRetain"};
  PLAIT_LIBRARY_FUNCTION(cuCtxPopCurrent_v2);
  PLAIT_LIBRARY_FUNCTION(cuCtxPushCurrent_v2);
  PLAIT_LIBRARY_FUNCTION(cuCtxRecordEvent);
  PLAIT_LIBRARY_FUNCTION(cuDeviceGet);
  PLAIT_LIBRARY_FUNCTION(cuDevicePrimaryCtxRetain);
  PLAIT_LIBRARY_FUNCTION(cuPointerGetAttributes);
  PLAIT_LIBRARY_FUNCTION(cuTensorMapEncodeTiled);
};

const DriverLibrary& Driver() {
  static const DriverLibrary& library = *new DriverLibrary;
  return library;
}

// The driver and the runtime number their errors alike.
absl::Status CheckDriver(CUresult result) {
  return Check(static_cast<cudaError_t>(result), "use the GPU");
}

// Returns the context that the runtime uses, in every library of the process. It is kept for the
// life of the process.
absl::StatusOr<CUcontext> PrimaryContext(int gpu) {
  static std::array<std::atomic<CUcontext>, kMostGpus> contexts;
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
  cudaGetLastError();  // Otherwise the host program would see this error as its own.
  // After these, driver_types.h says, the process must be relaunched. An uncorrectable error of
  // the memory ends the context too.
  constexpr std::array kLasting = {cudaErrorAssert,
                                   cudaErrorContained,
                                   cudaErrorECCUncorrectable,
                                   cudaErrorExternalDevice,
                                   cudaErrorHardwareStackError,
                                   cudaErrorIllegalAddress,
                                   cudaErrorIllegalInstruction,
                                   cudaErrorInvalidAddressSpace,
                                   cudaErrorInvalidPc,
                                   cudaErrorLaunchFailure,
                                   cudaErrorLaunchTimeout,
                                   cudaErrorMisalignedAddress,
                                   cudaErrorMpsClientTerminated,
                                   cudaErrorTensorMemoryLeak};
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

cudaError_t RecordContext(int gpu, cudaEvent_t event) {
  // The event belongs to this context, so the context exists.
  return static_cast<cudaError_t>(Driver().cuCtxRecordEvent(*PrimaryContext(gpu), event));
}

// For memory that CUDA does not know, the call succeeds and leaves the defaults.
bool IsPinned(const std::byte* first, int64_t bytes) {
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                           CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  unsigned type = 0;
  CUdeviceptr start = 0;
  size_t size = 0;
  std::array<void*, attributes.size()> values = {&type, &start, &size};
  const auto address = reinterpret_cast<CUdeviceptr>(first);
  return Driver().cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                         address) == CUDA_SUCCESS &&
         type == CU_MEMORYTYPE_HOST && start <= address && address + bytes <= start + size;
}

// A kernel's static shared memory counts against both limits.
cudaError_t AllowSharedMemory(const void* kernel, int64_t bytes, int64_t block_limit) {
  if (bytes == 0) return cudaSuccess;
  cudaFuncAttributes attributes{};
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel); error != cudaSuccess) {
    return error;
  }
  const auto fixed = static_cast<int64_t>(attributes.sharedSizeBytes);
  if (fixed + bytes <= kBasicSharedBytes) return cudaSuccess;
  // The limit belongs to the kernel, not the launch, so all threads must ask for the same one.
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              static_cast<int>(block_limit - fixed));
}

// CUDA lists the axes from the innermost, and leaves out that one's stride.
cudaError_t EncodeTensorMap(TmaDescriptor& descriptor, const std::byte* first,
                            const std::array<int64_t, 4>& shape,
                            const std::array<int64_t, 4>& strides) {
  static_assert(sizeof(descriptor) == sizeof(CUtensorMap) &&
                alignof(TmaDescriptor) >= alignof(CUtensorMap));
  constexpr std::array<cuuint32_t, 4> kBox = {TmaDescriptor::kBox, TmaDescriptor::kBox, 1, 1},
                                      kSteps = {1, 1, 1, 1};
  std::array<cuuint64_t, 4> sizes, bytes;
  for (int axis = 0; axis < 4; ++axis) {
    sizes[3 - axis] = shape[axis];
    bytes[3 - axis] = shape[axis] == 1 ? 0 : strides[axis] * sizeof(uint16_t);
  }
  return static_cast<cudaError_t>(Driver().cuTensorMapEncodeTiled(
      reinterpret_cast<CUtensorMap*>(&descriptor), CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
      const_cast<std::byte*>(first), sizes.data(), bytes.data() + 1, kBox.data(), kSteps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

bool Poll(absl::FunctionRef<bool()> done, std::chrono::nanoseconds patience) {
  constexpr std::chrono::nanoseconds kLongestNap = std::chrono::milliseconds(1);
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (waited >= patience) return false;
    if (waited > 4 * kLongestNap) {
      std::this_thread::sleep_for(std::min(waited / 128, kLongestNap));
    } else {
      std::this_thread::yield();  // It may be waiting for a thread that has no core.
    }
  }
  return true;
}

}  // namespace plait::internal::cuda
