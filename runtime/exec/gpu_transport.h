// A library that carries whole exchanges between GPUs.
#pragma once

#include <functional>
#include <vector>

#include <absl/status/status.h>

#include "plait/runtime/kernel/kernel_context.h"

struct CUstream_st;

namespace plait::internal {

// It numbers the GPUs by their ranks in the topology. Sessions of one process on the same GPUs
// share it.
class GpuTransport {
 public:
  // One rank's half of a copy.
  struct Message {
    bool incoming;
    int peer;
    Address address;
    int64_t bytes;
  };

  // Queues one rank's messages on a stream of its GPU. It may wait for the other ranks to do the
  // same, so each needs a thread of its own.
  using Carry = std::function<absl::Status(const KernelContext& context, CUstream_st* stream)>;

  virtual ~GpuTransport() = default;

  // Any thread may call this, at any time. `gathers` is that of the messages' instructions.
  virtual Carry Prepare(int rank, std::vector<Message> messages, bool gathers) = 0;

  // The rest, and a `Carry`, are for the run that has the turn on these GPUs.
  virtual bool connected() const = 0;
  virtual absl::Status Connect() = 0;
  // Says that some ranks may have queued an exchange that others never will.
  virtual void MarkBroken() = 0;
  // An error once messages that were queued can no longer arrive.
  virtual absl::Status Health() = 0;
  // Ends what is queued, and disconnects. It does not wait for the GPUs. No other thread may be
  // using the transport.
  virtual void Abort() = 0;
};

}  // namespace plait::internal
