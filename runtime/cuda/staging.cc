#include "plait/runtime/cuda/staging.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal::cuda {

class Staging::Channel {
 public:
  static constexpr int64_t kPart = 1 << 20;

  Channel(Owned<cudaStream_t> stream, Memory buffer)
      : stream_(std::move(stream)), buffer_(std::move(buffer)) {}

  absl::Status Copy(cudaMemcpyKind direction, const std::byte* from, std::byte* to, int64_t bytes) {
    const bool uploads = direction == cudaMemcpyHostToDevice;
    if (!IsPinned(uploads ? from : to, bytes)) {
      return uploads ? Upload(from, to, bytes) : Download(from, to, bytes);
    }
    ABSL_RETURN_IF_ERROR(Start(direction, from, to, bytes));
    return Finish();
  }

 private:
  absl::Status Upload(const std::byte* from, std::byte* to, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kPart) {
      const int64_t part = std::min(kPart, bytes - at);
      std::memcpy(HalfFor(at), from + at, part);
      ABSL_RETURN_IF_ERROR(Finish());
      ABSL_RETURN_IF_ERROR(Start(cudaMemcpyHostToDevice, HalfFor(at), to + at, part));
    }
    return Finish();
  }

  absl::Status Download(const std::byte* from, std::byte* to, int64_t bytes) {
    const auto fetch = [&](int64_t at) {
      return Start(cudaMemcpyDeviceToHost, from + at, HalfFor(at), std::min(kPart, bytes - at));
    };
    ABSL_RETURN_IF_ERROR(fetch(0));
    for (int64_t at = 0; at < bytes; at += kPart) {
      ABSL_RETURN_IF_ERROR(Finish());
      if (at + kPart < bytes) ABSL_RETURN_IF_ERROR(fetch(at + kPart));
      std::memcpy(to + at, HalfFor(at), std::min(kPart, bytes - at));
    }
    return absl::OkStatus();
  }

  std::byte* HalfFor(int64_t at) const { return buffer_.get() + at % (2 * kPart); }

  absl::Status Start(cudaMemcpyKind direction, const std::byte* from, std::byte* to,
                     int64_t bytes) {
    return Check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()), kAction);
  }

  absl::Status Finish() {
    cudaError_t state = cudaSuccess;
    const auto done = [&] { return (state = Query(stream_)) != cudaErrorNotReady; };
    if (!Poll(done, std::chrono::minutes(1))) Abandon(stream_);
    return Check(state, kAction);
  }

  static constexpr std::string_view kAction = "copy between the host and the GPU";

  Owned<cudaStream_t> stream_;
  Memory buffer_;
};

absl::StatusOr<std::shared_ptr<Staging::Channel>> Staging::TakeChannel() {
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    std::shared_ptr<Channel> channel = std::move(idle_.back());
    idle_.pop_back();
    return channel;
  }
  ABSL_ASSIGN_OR_RETURN(Owned<cudaStream_t> stream, NewStream(gpu_, /*urgent=*/true));
  ABSL_ASSIGN_OR_RETURN(Memory buffer, AllocatePinned(gpu_, 2 * Channel::kPart));
  return std::make_shared<Channel>(std::move(stream), std::move(buffer));
}

absl::Status Staging::Copy(cudaMemcpyKind direction, const std::byte* from, std::byte* to,
                           int64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  const DeviceGuard guard(gpu_);
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Channel> channel, TakeChannel());
  ABSL_RETURN_IF_ERROR(channel->Copy(direction, from, to, bytes));
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(channel));
  return absl::OkStatus();
}

}  // namespace plait::internal::cuda
