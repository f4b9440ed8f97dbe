#include "plait/comm/transport/request_list.h"

#include <algorithm>
#include <thread>

#include "plait/runtime/base/shape.h"

namespace plait::internal {

// Past 4 KiB MPI first asks the receiver, which takes longer than a few short messages do.
static int64_t PartLength(int64_t bytes) { return bytes <= 9000 ? 3000 : Wire::kLongestMessage; }

int64_t Letters::PartsOf(int64_t bytes) { return CeilDiv(bytes, PartLength(bytes)); }

void Letters::Clear() {
  letters_.clear();
  ended_ = 0;
  got_blank_ = false;
}

void Letters::Send(int to, int tag, const std::byte* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PartLength(bytes)) {
    const int64_t part = std::min(bytes - at, PartLength(bytes));
    letters_.push_back({wire_->Send(to, tag, data + at, part), to, /*incoming=*/false});
  }
}

void Letters::Receive(int from, int tag, std::byte* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PartLength(bytes)) {
    const int64_t part = std::min(bytes - at, PartLength(bytes));
    letters_.push_back({wire_->Receive(from, tag, data + at, part), from, /*incoming=*/true});
  }
}

void Letters::SendBlank(int to, int tag, int64_t bytes) {
  for (int64_t part = 0; part < PartsOf(bytes); ++part) {
    letters_.push_back({wire_->Send(to, tag, nullptr, 0), to, /*incoming=*/false});
  }
}

bool Letters::Test(int count) {
  for (; ended_ < count; ++ended_) {
    if (broken_) return false;
    const int64_t bytes = wire_->Test(letters_[ended_].request);
    broken_ = bytes == Wire::kBroken;
    if (bytes < 0) return false;
    got_blank_ = got_blank_ || (bytes == 0 && letters_[ended_].incoming);
  }
  return true;
}

void Letters::Abandon() {
  for (; ended_ < posted(); ++ended_) wire_->Abandon(letters_[ended_].request);
}

void Vigil::Pause() const {
  using namespace std::chrono_literals;
  const Clock::duration long_as = waited();
  if (long_as > 100ms) {
    std::this_thread::sleep_for(50us);
  } else if (long_as > 20us) {
    std::this_thread::yield();
  }
}

}  // namespace plait::internal
