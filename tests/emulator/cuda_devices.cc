// Emulates the CUDA runtime and driver: devices, errors, memory, copies and launches.
#include <cuda.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "plait/tests/emulator/memory.h"
#include "plait/tests/emulator/runtime_call.h"
#include "plait/tests/emulator/shim.h"

namespace plait::emulator {
namespace {

// A context is the address of its GPU's entry here.
std::array<char, kGpus> primary_contexts;

// Each GPU has a bit for each peer whose memory its kernels may touch.
std::array<unsigned, kGpus> enabled_peers;

// Returns the shared memory limits that calls have raised, by GPU and kernel.
auto& SharedLimits() {
  static auto& limits = *new std::map<std::pair<int, const void*>, size_t>;
  return limits;
}

int FromEnvironment(const char* name, int otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no test sets one.
  return text == nullptr ? otherwise : std::stoi(text);
}

size_t DynamicSharedLimit(const void* kernel) {
  const auto raised = SharedLimits().find({CurrentGpu(), kernel});
  return raised != SharedLimits().end() ? raised->second
                                        : (48 << 10) - controls().static_shared_bytes;
}

void RequireGpu(int gpu) { Require(gpu >= 0 && gpu < kGpus, "there is no such device"); }

cudaError_t Allocate(int place, void** block, size_t bytes) {
  return RuntimeCall([&] {
    RequireNoCapture();
    *block = FailsNow() ? nullptr : AllocateOn(place, bytes);
    return *block == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
  });
}

// This waits for the current GPU only, so work that another GPU has queued finds the block gone.
cudaError_t Free(int place, void* block) {
  return Enter("freeing memory", cudaErrorInvalidValue, [&] {
    RequireNoCapture();
    Require(PlaceOf(block, 1) == place, "the block is not of this kind, or of the current device");
    Require(RunAllOf(CurrentGpu()) || LostWith(CurrentGpu()) != cudaSuccess,
            "it would wait for ever");
    Release(block);
    return LostWith(CurrentGpu());
  });
}

struct Side {
  void* first;
  int place;
  size_t pitch;
};

void EnqueueCopy(cudaStream_t stream, Side from, Side to, size_t bytes, size_t rows) {
  constexpr size_t kLongestPitch = (size_t{1} << 31) - 1;
  RequireCurrent(stream);
  Require(from.place == stream->gpu || to.place == stream->gpu, "the stream is of neither device");
  unsigned gpus = 0;
  for (const Side& side : {from, to}) {
    Require(side.pitch >= bytes && (rows == 1 || side.pitch <= kLongestPitch),
            "a pitch is invalid");
    Require(PlaceOf(side.first, (rows - 1) * side.pitch + bytes) == side.place,
            "one side is not where the call says, is not pinned, or overruns its allocation");
    if (side.place != kPinned) gpus |= 1U << side.place;
  }
  if (controls().recorder) {
    return controls().recorder(
        CopyCall{static_cast<int64_t>(bytes * rows), from.place == to.place});
  }
  Enqueue(stream, {Operation::kCopy, gpus, [=] {
                     for (size_t row = 0; row < rows; ++row) {
                       std::memcpy(static_cast<char*>(to.first) + row * to.pitch,
                                   static_cast<char*>(from.first) + row * from.pitch, bytes);
                     }
                   }});
}

// With cudaMemcpyDefault the address says where a side is. Only that may cross between GPUs.
void EnqueueCopyOfKind(cudaMemcpyKind kind, cudaStream_t stream, Side from, Side to, size_t bytes,
                       size_t rows) {
  if (kind == cudaMemcpyDefault) {
    from.place = PlaceOf(from.first, 1);
    to.place = PlaceOf(to.first, 1);
    Require(from.place != kElsewhere && to.place != kElsewhere, "one side is not pinned");
  } else {
    from.place = kind == cudaMemcpyHostToDevice ? kPinned : CurrentGpu();
    to.place = kind == cudaMemcpyDeviceToHost ? kPinned : CurrentGpu();
  }
  if (from.place == kPinned || to.place == kPinned) {
    ++tally().host_copies;
  } else if (from.place != to.place) {
    ++(rows == 1 ? tally().peer_copies : tally().pitched_copies);
  }
  EnqueueCopy(Resolve(stream), from, to, bytes, rows);
}

void RequireNotCaptured(cudaStream_t stream) {
  Require(stream == nullptr || stream->capture == nullptr,
          "a copy that names its devices cannot be captured");
}

}  // namespace

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, const void* kernel,
                         std::span<const std::byte> arguments, std::function<void()> thread) {
  return FallibleCall(cudaErrorLaunchOutOfResources, [&] {
    const auto [grid, block] = std::pair(config.gridDim, config.blockDim);
    const int gpu = CurrentGpu();
    RequireCurrent(config.stream);
    Require(grid.x > 0 && grid.x < 1U << 31 && block.x * block.y > 0 && block.x * block.y <= 1024,
            "the launch is past a limit");
    Require(grid.y * grid.z * block.z == 1 && block.x * block.y % 32 == 0,
            "this shape is not emulated");
    Require(config.dynamicSmemBytes <= DynamicSharedLimit(kernel),
            "the kernel may not have this much shared memory");
    Require(arguments.size() <= 4096, "the arguments are too large");
    for (size_t at = 0; at + sizeof(void*) <= arguments.size(); at += sizeof(void*)) {
      const void* word = nullptr;
      std::memcpy(static_cast<void*>(&word), &arguments[at], sizeof(word));
      Require(!IsPageable(word), "an argument points to memory of the host");
    }
    tally().most_blocks = std::max(tally().most_blocks, grid.x);
    static const int kFaultingKernel = FromEnvironment("PLAIT_EMULATED_FAULT", 0);
    const bool faults = ++tally().kernels == controls().faulting_kernel.value_or(kFaultingKernel);
    if (controls().recorder) {
      return controls().recorder(KernelLaunch{kernel,
                                              grid.x,
                                              block.x,
                                              block.y,
                                              config.dynamicSmemBytes,
                                              {arguments.begin(), arguments.end()}});
    }
    Enqueue(config.stream,
            {Operation::kKernel, 1U << gpu | (controls().peer_access ? enabled_peers[gpu] : 0),
             [config, gpu, faults, thread = std::move(thread)] {
               if (faults) LostWith(gpu) = cudaErrorIllegalAddress;
               if (!faults) RunGrid(config, thread);
             }});
  });
}

}  // namespace plait::emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA spells them otherwise.
using namespace plait::emulator;  // NOLINT(google-build-using-namespace): these must be global.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
  // clang-format off
  switch (error) {
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorLaunchOutOfResources: return "cudaErrorLaunchOutOfResources";
    case cudaErrorIllegalAddress: return "cudaErrorIllegalAddress";
    default: return "cudaErrorUnknown";
  }
  // clang-format on
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "emulated failure";
}

cudaError_t cudaGetDeviceCount(int* count) {
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = FromEnvironment("PLAIT_EMULATED_DRIVER", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  const int sm = FromEnvironment("PLAIT_EMULATED_SM", kSm);
  *properties = {.name = "Emulated GPU",
                 .totalGlobalMem = size_t{20} << 30,
                 .major = sm / 10,
                 .minor = sm % 10,
                 .multiProcessorCount = kMultiprocessors};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  return Enter("cudaDeviceGetAttribute", cudaErrorInvalidValue, [&] {
    RequireGpu(gpu);
    if (attribute == cudaDevAttrComputeCapabilityMajor) {
      *value = kSm / 10;
    } else if (attribute == cudaDevAttrMultiProcessorCount) {
      *value = controls().multiprocessors;
    } else {
      Require(attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin, "this is not emulated");
      *value = controls().shared_bytes;
    }
    return FailsNow() ? cudaErrorUnknown : cudaSuccess;
  });
}

CUresult cuDeviceGet(CUdevice* device, int gpu) {
  *device = gpu;
  return gpu >= 0 && gpu < kGpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&primary_contexts.at(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const auto lock = Lock();
  Contexts().push_back(
      static_cast<int>(reinterpret_cast<char*>(context) - primary_contexts.data()));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return Enter("cuCtxPopCurrent", CUDA_ERROR_INVALID_CONTEXT, [&] {
    cuDevicePrimaryCtxRetain(context, CurrentGpu());
    Contexts().pop_back();
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int gpu, int peer) {
  *can = gpu != peer && controls().peer_access ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  return RuntimeCall([&] {
    Require(controls().peer_access && peer != CurrentGpu(), "these are not peers");
    unsigned& enabled = enabled_peers[CurrentGpu()];
    return std::exchange(enabled, enabled | 1U << peer) == enabled
               ? cudaErrorPeerAccessAlreadyEnabled
               : cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  return RuntimeCall([&] {
    *attributes = {.sharedSizeBytes = static_cast<size_t>(controls().static_shared_bytes)};
    return cudaSuccess;
  });
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return FallibleCall(cudaErrorUnknown, [&] {
    Require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, "this is not emulated");
    Require(value + controls().static_shared_bytes <= controls().shared_bytes,
            "no block has that much shared memory");
    SharedLimits()[{CurrentGpu(), kernel}] = value;
  });
}

// It leaves zeros for memory that it does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  return Enter("cuPointerGetAttributes", CUDA_ERROR_INVALID_VALUE, [&] {
    CurrentGpu();
    const auto* address =
        reinterpret_cast<const void*>(pointer);  // NOLINT(performance-no-int-to-ptr)
    const std::span<const std::byte> block = AllocationAround(address);
    const unsigned type =
        PlaceOf(address, 1) == kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; ++i) {
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *static_cast<unsigned*>(values[i]) = block.empty() ? 0 : type;
      } else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
        *static_cast<CUdeviceptr*>(values[i]) = reinterpret_cast<CUdeviceptr>(block.data());
      } else {
        Require(attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE, "this is not emulated");
        *static_cast<size_t*>(values[i]) = block.size();
      }
    }
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaMalloc(void** block, size_t bytes) { return Allocate(CurrentGpu(), block, bytes); }
cudaError_t cudaFree(void* block) { return Free(CurrentGpu(), block); }
cudaError_t cudaFreeHost(void* block) { return Free(kPinned, block); }
cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned /*flags*/) {
  return Allocate(kPinned, block, bytes);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    EnqueueCopyOfKind(kind, stream, {.first = const_cast<void*>(from), .pitch = bytes},
                      {.first = to, .pitch = bytes}, bytes, 1);
  });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t bytes, size_t rows, cudaMemcpyKind kind, cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    EnqueueCopyOfKind(kind, stream, {.first = const_cast<void*>(from), .pitch = from_pitch},
                      {.first = to, .pitch = to_pitch}, bytes, rows);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_gpu, const void* from, int from_gpu, size_t bytes,
                                cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    RequireNotCaptured(stream);
    ++tally().peer_copies;
    EnqueueCopy(stream, {const_cast<void*>(from), from_gpu, bytes}, {to, to_gpu, bytes}, bytes, 1);
  });
}

cudaError_t cudaMemcpy3DPeerAsync(const cudaMemcpy3DPeerParms* copy, cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    RequireNotCaptured(stream);
    ++tally().pitched_copies;
    Require(copy->extent.depth == 1, "this is not emulated");
    EnqueueCopy(stream, {copy->srcPtr.ptr, copy->srcDevice, copy->srcPtr.pitch},
                {copy->dstPtr.ptr, copy->dstDevice, copy->dstPtr.pitch}, copy->extent.width,
                copy->extent.height);
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
