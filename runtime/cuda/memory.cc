#include "plait/runtime/cuda/memory.h"

#include <mutex>
#include <utility>
#include <vector>

#include "plait/runtime/base/device.h"
#include "plait/runtime/base/status.h"

namespace plait::internal::cuda {
namespace {

struct Allocation {
  int gpu;
  void* address;
  cudaError_t (*release)(void*);
};

class Reclaimer {
 public:
  // It is never destroyed, since a session may outlive this file's statics.
  static Reclaimer& Instance() {
    static Reclaimer& instance = *new Reclaimer;
    return instance;
  }

  void WaitFor(Owned<cudaEvent_t> event) {
    const std::scoped_lock lock(mutex_);
    unfinished_.push_back(std::move(event));
  }

  void Free(const Allocation& allocation) {
    {
      const std::scoped_lock lock(mutex_);
      set_aside_.push_back(allocation);
    }
    Sweep();
  }

  // Frees the blocks that were set aside. Returns false if abandoned work is still running.
  bool Sweep() {
    std::unique_lock lock(mutex_);
    std::erase_if(unfinished_, [](const Owned<cudaEvent_t>& event) {
      return Query(event) != cudaErrorNotReady;
    });
    if (!unfinished_.empty()) return false;
    const std::vector<Allocation> due = std::exchange(set_aside_, {});
    lock.unlock();
    for (const Allocation& allocation : due) {
      const std::scoped_lock freeing(FreeingLock());
      const DeviceGuard guard(allocation.gpu);
      allocation.release(allocation.address);
    }
    return true;
  }

 private:
  std::mutex mutex_;
  std::vector<Owned<cudaEvent_t>> unfinished_;
  std::vector<Allocation> set_aside_;
};

Memory Own(const Allocation& allocation) {
  return {static_cast<std::byte*>(allocation.address),
          [allocation](std::byte* /*address*/) { Reclaimer::Instance().Free(allocation); }};
}

}  // namespace

absl::StatusOr<Memory> AllocateOnGpu(int gpu, int64_t bytes) {
  Reclaimer::Instance().Sweep();
  const DeviceGuard guard(gpu);
  void* address = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaMalloc(&address, bytes),
                             absl::StrCat("allocate ", FormatBytes(bytes), " on cuda:", gpu)));
  return Own({gpu, address, cudaFree});
}

absl::StatusOr<Memory> AllocatePinned(int gpu, int64_t bytes) {
  const DeviceGuard guard(gpu);
  void* address = nullptr;
  ABSL_RETURN_IF_ERROR(
      Check(cudaHostAlloc(&address, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
            absl::StrCat("pin ", FormatBytes(bytes), " of host memory")));
  return Own({gpu, address, cudaFreeHost});
}

std::shared_mutex& FreeingLock() {
  static std::shared_mutex lock;
  return lock;
}

bool HasAbandonedWork() { return !Reclaimer::Instance().Sweep(); }

void Abandon(const Owned<cudaStream_t>& stream) {
  const int gpu = GpuOf(stream);
  const DeviceGuard guard(gpu);
  absl::StatusOr<Owned<cudaEvent_t>> end = NewEvent(gpu);
  if (end.ok() && cudaEventRecord(end->get(), stream.get()) == cudaSuccess) {
    Reclaimer::Instance().WaitFor(*std::move(end));
  }
}

}  // namespace plait::internal::cuda
