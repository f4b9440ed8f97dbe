// Copies between a GPU and host memory.
#pragma once

#include <mutex>
#include <vector>

#include "plait/runtime/cuda/memory.h"

namespace plait::internal::cuda {

// Unless the host's memory is pinned, bytes pass through the two halves of a pinned buffer: the
// host works on one while the GPU works on the other. Each copy that is under way has a buffer and
// a stream of its own.
class Staging {
 public:
  explicit Staging(int gpu) : gpu_(gpu) {}

  // Returns once the bytes have arrived.
  absl::Status Copy(cudaMemcpyKind direction, const std::byte* from, std::byte* to, int64_t bytes);

 private:
  class Channel;

  absl::StatusOr<std::shared_ptr<Channel>> TakeChannel();

  int gpu_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Channel>> idle_;
};

}  // namespace plait::internal::cuda
