#include "plait/comm/transport/request_list.h"

#include <algorithm>
#include <thread>

namespace plait::internal {

// Above 4 KiB MPI needs a handshake with the receiver, which is slower than a few short messages.
static int64_t PartLength(int64_t bytes) {
  return bytes <= 9000 ? 3000 : HostTransport::kLongestMessage;
}

void RequestList::Clear() {
  requests_.clear();
  ended_ = 0;
  got_empty_ = false;
}

void RequestList::Send(int to, int tag, const std::byte* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PartLength(bytes)) {
    const int64_t part = std::min(bytes - at, PartLength(bytes));
    requests_.push_back({transport_->Send(to, tag, data + at, part), to, /*incoming=*/false});
  }
}

void RequestList::Receive(int from, int tag, std::byte* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PartLength(bytes)) {
    const int64_t part = std::min(bytes - at, PartLength(bytes));
    requests_.push_back({transport_->Receive(from, tag, data + at, part), from, /*incoming=*/true});
  }
}

void RequestList::SendEmpty(int to, int tag, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PartLength(bytes)) {
    requests_.push_back({transport_->Send(to, tag, nullptr, 0), to, /*incoming=*/false});
  }
}

bool RequestList::Test(int count) {
  for (; ended_ < count; ++ended_) {
    if (broken_) return false;
    const int64_t bytes = transport_->Test(requests_[ended_].handle);
    broken_ = bytes == HostTransport::kBroken;
    if (bytes < 0) return false;
    got_empty_ = got_empty_ || (bytes == 0 && requests_[ended_].incoming);
  }
  return true;
}

void RequestList::Abandon() {
  for (; ended_ < posted(); ++ended_) transport_->Abandon(requests_[ended_].handle);
}

void Backoff::Pause() const {
  using namespace std::chrono_literals;
  const Clock::duration long_as = waited();
  if (long_as > 100ms) {
    std::this_thread::sleep_for(50us);
  } else if (long_as > 20us) {
    std::this_thread::yield();
  }
}

}  // namespace plait::internal
