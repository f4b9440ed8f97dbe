// Wraps the CUDA runtime in statuses and owning handles.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <memory>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace plait::internal::cuda {

struct TmaDescriptor;

inline constexpr int kMostGpus = 256;

// Converts a CUDA error to a status, whose message is "cannot", then `action`, and then the reason.
absl::Status Check(cudaError_t error, std::string_view action);

// Makes a GPU this thread's current one for a scope. Every call of the runtime needs that, or else
// it would create a context on GPU 0. So would cudaSetDevice, when it restored the caller's device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int gpu);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  // The guard cannot fail once it has succeeded for this GPU.
  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

// Destroys a handle, without waiting for work that is queued.
struct Destroy {
  void operator()(cudaStream_t stream) const { Apply(cudaStreamDestroy, stream); }
  void operator()(cudaEvent_t event) const { Apply(cudaEventDestroy, event); }
  void operator()(cudaGraph_t graph) const { Apply(cudaGraphDestroy, graph); }
  void operator()(cudaGraphExec_t graph) const { Apply(cudaGraphExecDestroy, graph); }

  template <class Handle>
  cudaError_t Apply(cudaError_t (*function)(Handle), Handle handle) const {
    const DeviceGuard guard(gpu);
    return function(handle);
  }

  int gpu = 0;
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

template <class Handle>
int GpuOf(const std::unique_ptr<Handle, Destroy>& owned) {
  return owned.get_deleter().gpu;
}

// These return cudaErrorNotReady until the work before them has finished.
inline cudaError_t Query(const Owned<cudaStream_t>& stream) {
  return stream.get_deleter().Apply(cudaStreamQuery, stream.get());
}
inline cudaError_t Query(const Owned<cudaEvent_t>& event) {
  return event.get_deleter().Apply(cudaEventQuery, event.get());
}

// Returns a stream that does not wait for the default stream. An urgent one has a higher priority.
absl::StatusOr<Owned<cudaStream_t>> NewStream(int gpu, bool urgent);
absl::StatusOr<Owned<cudaEvent_t>> NewEvent(int gpu);

// Records in the event the work that every stream of the GPU has now. If one of them is being
// captured, this fails and invalidates the capture.
cudaError_t RecordContext(int gpu, cudaEvent_t event);

// Returns whether all these bytes are in one block of pinned host memory. A GPU must be current.
bool IsPinned(const std::byte* first, int64_t bytes);

// Lets a kernel of the current GPU have `bytes` of dynamic shared memory, where a block may have
// `block_limit` bytes in all.
cudaError_t AllowSharedMemory(const void* kernel, int64_t bytes, int64_t block_limit);

// See `Stream::DescribeTensor`.
cudaError_t EncodeTensorMap(TmaDescriptor& descriptor, const std::byte* first,
                            const std::array<int64_t, 4>& shape,
                            const std::array<int64_t, 4>& strides);

// Returns true once `done` is, or false after `patience`. It yields at first, and later sleeps for
// a small part of the time so far. Plait polls because CUDA's own waits cannot be interrupted.
bool Poll(absl::FunctionRef<bool()> done,
          std::chrono::nanoseconds patience = std::chrono::nanoseconds::max());

}  // namespace plait::internal::cuda
