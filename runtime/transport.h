// A library that carries whole exchanges between GPUs.
#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "plait/runtime/call.h"

struct CUstream_st;

namespace plait::internal {

// It numbers the GPUs by their ranks in the topology, and does this process's part of each message.
// Sessions of one process on the same GPUs share it.
class GpuTransport {
 public:
  struct Message {
    int sender;
    int receiver;
    Address from;
    Address to;
    int64_t bytes;
  };

  // Queues the messages on the streams, which are those of this process's ranks.
  using Carry =
      std::function<absl::Status(const Call& call, std::span<CUstream_st* const> streams)>;

  virtual ~GpuTransport() = default;

  // Any thread may call this, at any time.
  virtual Carry Prepare(std::vector<Message> messages) = 0;

  // The rest needs this, for a whole run. It is one for the process, since the messages of two
  // transports can deadlock on one GPU.
  static std::mutex& Turn() {
    static std::mutex turn;
    return turn;
  }

  virtual bool connected() const = 0;
  virtual absl::Status Connect() = 0;
  // An error once messages that were queued can no longer arrive.
  virtual absl::Status Health() = 0;
  // Ends what is queued, and disconnects. It does not wait.
  virtual void Abort() = 0;
};

}  // namespace plait::internal
