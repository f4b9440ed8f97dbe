// Messages that are under way, and the patience to wait for them.
#pragma once

#include <chrono>
#include <vector>

#include "plait/comm/transport/host_transport.h"

namespace plait::internal {

// They are seen to end in the order in which they were posted.
class RequestList {
 public:
  struct Request {
    HostTransport::Request handle;
    int peer;
    bool incoming;
  };

  explicit RequestList(HostTransport& transport) : transport_(&transport) {}

  void Clear();

  // A message of any length. An empty one is not sent.
  void Send(int to, int tag, const std::byte* data, int64_t bytes);
  void Receive(int from, int tag, std::byte* data, int64_t bytes);
  // Takes the place of a message of so many bytes, and tells its receiver that there is none.
  void SendEmpty(int to, int tag, int64_t bytes);

  int posted() const { return static_cast<int>(requests_.size()); }
  int ended() const { return ended_; }
  bool got_empty() const { return got_empty_; }
  bool broken() const { return broken_; }
  // The process that the first letter under way is for, or from.
  int awaited() const { return requests_[ended_].peer; }

  // Whether the first `count` have ended.
  bool Test(int count);
  bool TestAll() { return Test(posted()); }
  void Abandon();

 private:
  HostTransport* transport_;
  std::vector<Request> requests_;
  int ended_ = 0;
  bool got_empty_ = false;
  bool broken_ = false;
};

// Polls eagerly at first, then makes way for others, and sleeps once a wait is long.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  void Pause() const;
  Clock::duration waited() const { return Clock::now() - start_; }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace plait::internal
