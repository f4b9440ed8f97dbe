// Tracks the messages that are in flight, and paces the polling for them.
#pragma once

#include <chrono>
#include <vector>

#include "plait/comm/transport/host_transport.h"

namespace plait::internal {

// Holds requests, which are seen to complete in the order in which they were posted.
class RequestList {
 public:
  struct Request {
    HostTransport::Request handle;
    int peer;
    bool incoming;
  };

  explicit RequestList(HostTransport& transport) : transport_(&transport) {}

  void Clear();

  // These post a message of any length. An empty message is not sent.
  void Send(int to, int tag, const std::byte* data, int64_t bytes);
  void Receive(int from, int tag, std::byte* data, int64_t bytes);
  // Stands in for a message of `bytes`, and tells its receiver that there is no data.
  void SendEmpty(int to, int tag, int64_t bytes);

  int posted() const { return static_cast<int>(requests_.size()); }
  int ended() const { return ended_; }
  bool got_empty() const { return got_empty_; }
  bool broken() const { return broken_; }
  // Returns the peer of the first request that has not completed.
  int awaited() const { return requests_[ended_].peer; }

  // Returns whether the first `count` requests have completed.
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

// Polls eagerly at first, then yields, and sleeps once a wait is long.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  void Pause() const;
  Clock::duration waited() const { return Clock::now() - start_; }

 private:
  Clock::time_point start_ = Clock::now();
};

}  // namespace plait::internal
