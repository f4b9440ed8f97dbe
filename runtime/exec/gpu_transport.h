// Declares the interface of a library that carries whole exchanges between GPUs.
#pragma once

#include <functional>
#include <vector>

#include <absl/status/status.h>

#include "plait/runtime/kernel/kernel_context.h"

struct CUstream_st;

namespace plait::internal {

// A transport numbers the GPUs by their ranks in the topology. The sessions of one process that use
// the same GPUs share one transport.
class GpuTransport {
 public:
  // Describes one rank's half of a copy.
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

  // Any thread may call this, at any time. `gathers` is Instruction::gathers of the messages.
  virtual Carry Prepare(int rank, std::vector<Message> messages, bool gathers) = 0;

  // Only the run that holds these GPUs' TransportLock may call the functions below, or a `Carry`.
  virtual bool connected() const = 0;
  virtual absl::Status Connect() = 0;
  // Records that some ranks may have queued an exchange that others never will.
  virtual void MarkBroken() = 0;
  // Returns an error once messages that were queued can no longer arrive.
  virtual absl::Status Health() = 0;
  // Cancels what is queued, and disconnects. It does not wait for the GPUs. No other thread may be
  // using the transport.
  virtual void Abort() = 0;
};

}  // namespace plait::internal
