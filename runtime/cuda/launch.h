// Defines what a CUDA kernel is prepared and launched with. It has no Abseil, since nvcc parses it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>

#include "plait/runtime/base/device.h"
#include "plait/runtime/kernel/signature.h"

// These precede a loop in a kernel. An array stays in registers only if its loops are unrolled.
#ifdef __CUDA_ARCH__
#define PLAIT_UNROLLED _Pragma("unroll")
#define PLAIT_ROLLED _Pragma("unroll 1")
#else
#define PLAIT_UNROLLED
#define PLAIT_ROLLED
#endif

namespace plait::internal::cuda {

class Queues;

// Every GPU allows a block this much shared memory.
inline constexpr int64_t kBasicSharedBytes = 48 << 10;

struct Gpu {
  int ordinal = 0;
  int generation = 8;  // This is the major number of its compute capability.
  int multiprocessors = 1;
  int64_t shared_bytes = kBasicSharedBytes;  // One block may have at most this much.
  CudaOptions options;
};

// Holds what `ForCuda` may know, and ask for. Planning calls `ForCuda` too, with no GPU, to learn
// the size of its scratch, so that size must not depend on `gpu`.
class Setup {
 public:
  // Buffers start at multiples of kGpuAlignment, and so does the scratch.
  void NeedScratch(int64_t bytes) { scratch_bytes = std::max(scratch_bytes, bytes); }

  // Fails the preparation if an axis of an input is longer than this.
  void LimitAxes(const Signature& signature, int64_t longest) const;

  Gpu gpu;
  bool reproducible = false;  // This is as in the signature.
  // A kernel that may raise a DeviceError sets this, to turn the bad value into a message.
  std::function<std::string(int64_t)> explain;

  int64_t scratch_bytes = 0;
  absl::Status* status = nullptr;  // It is null during planning.
};

// Lets a kernel fail the run because of its data. The kernel must continue and stay within its
// operands, since a bad address would make the GPU unusable for the whole process.
struct DeviceError {
  __device__ void Raise(int64_t bad_value) {
    value = bad_value;
    raised = true;
  }

  int64_t value;
  bool raised;
};

// A launch may get fewer blocks than it asks for, so every kernel loops over its work.
struct Grid {
  int64_t blocks;
  int width = 256;
  int height = 1;
  int64_t shared_bytes = 0;
};

// Describes a tensor of four axes and a half type to tma.cuh. This is CUDA's CUtensorMap.
struct alignas(128) TmaDescriptor {
  static constexpr int kBox = 64;  // A box has this many rows and columns of the last two axes.

  std::array<uint64_t, 16> bits;
};

// Represents one execution of a KernelFn. A failure goes to the run, and later calls do nothing.
class Stream {
 public:
  static constexpr int kNoCheck = -1;

  Stream(const KernelContext& context, const Gpu& gpu, int check);

  template <class T = std::byte>
  const T* input(int index) const {
    return reinterpret_cast<const T*>(Input(index));
  }
  template <class T = std::byte>
  T* output(int index) const {
    return reinterpret_cast<T*>(Output(index));
  }
  template <class T = std::byte>
  T* scratch(int64_t offset = 0) const {
    return reinterpret_cast<T*>(Scratch() + offset);
  }
  DeviceError* device_error() const;

  // Every kernel takes one struct.
  template <class Arguments>
  void Launch(void (*kernel)(Arguments), const Grid& grid,
              const std::type_identity_t<Arguments>& arguments) const {
    const cudaLaunchConfig_t config = Configure(reinterpret_cast<const void*>(kernel), grid);
    if (config.stream == nullptr) return;
    Report(cudaLaunchKernelEx(&config, kernel, arguments), "launch a kernel");
  }

  // Describes a view with dense rows, whose strides and address are multiples of 16 bytes.
  void DescribeTensor(TmaDescriptor& descriptor, const std::byte* first,
                      const std::array<int64_t, 4>& shape,
                      const std::array<int64_t, 4>& strides) const;

  const Gpu& gpu() const { return gpu_; }
  // Returns the stream to queue one operation on, or null if the run has stopped.
  cudaStream_t Next() const;
  bool stopped() const;
  void Report(cudaError_t error, const char* action) const;
  void Fail(const absl::Status& status) const;

 private:
  const std::byte* Input(int index) const;
  std::byte* Output(int index) const;
  std::byte* Scratch() const;
  cudaLaunchConfig_t Configure(const void* kernel, const Grid& grid) const;

  const KernelContext& context_;
  Queues& queues_;
  const Gpu& gpu_;
  int check_;
};

}  // namespace plait::internal::cuda
