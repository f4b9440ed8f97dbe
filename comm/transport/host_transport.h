// Declares the interface for messages between processes. The optional MPI part implements it, and
// a program may give `Processes::Over` its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace plait {

// Messages with one sender, receiver and tag arrive in order. No call waits for another process
// unless it says so. One thread at a time makes the calls, but it may be any of a run's threads.
class HostTransport {
 public:
  static constexpr int64_t kLongestMessage = 1 << 30;
  static constexpr int64_t kPending = -1;
  static constexpr int64_t kBroken = -2;

  using Request = uint64_t;

  virtual ~HostTransport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // A transport that shares its tags with the host program may switch to a private communicator
  // here, and wait for all processes. Until then only tags 0 and 1 are used.
  virtual void MakePrivate() {}
  // Closes the transport, and may wait for all processes.
  virtual void Close() {}

  // A message may be shorter than its receiver's room, and a run that has failed sends empty ones.
  virtual Request Send(int to, int tag, const std::byte* data, int64_t bytes) = 0;
  virtual Request Receive(int from, int tag, std::byte* data, int64_t room) = 0;

  // Returns kPending, kBroken, or the length of a message that has completed, which ends the
  // request. The length means nothing for a send. A transport that cannot tell it returns the room,
  // and the receiver then learns of a failure a little later.
  virtual int64_t Test(Request& request) = 0;
  // Is called between polls by a thread that has nothing else to do. A transport that has threads
  // of its own may sleep here until a request completes, for about a millisecond at most.
  virtual void Idle() {}
  // Gives up on a request, which may still use its memory afterwards.
  virtual void Abandon(Request& request) = 0;

  // Returns why `Test` returned kBroken, and is empty until it has.
  virtual std::string fault() const = 0;
};

}  // namespace plait
