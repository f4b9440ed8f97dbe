// Declares the interface for messages between processes. The optional MPI part implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace plait::internal {

// Messages with one sender, receiver and tag arrive in order. No call waits for another process
// unless it says so, and one thread at a time makes the calls.
class HostTransport {
 public:
  static constexpr int64_t kLongestMessage = 1 << 30;
  static constexpr int64_t kPending = -1;
  static constexpr int64_t kBroken = -2;

  using Request = uint64_t;

  virtual ~HostTransport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Switches to a private communicator, and waits for all processes. Until then the communicator is
  // shared with the host program, and only tags 0 and 1 may be used.
  virtual void MakePrivate() = 0;
  // Closes the transport, and waits for all processes.
  virtual void Close() = 0;

  virtual Request Send(int to, int tag, const std::byte* data, int64_t bytes) = 0;
  virtual Request Receive(int from, int tag, std::byte* data, int64_t room) = 0;

  // Returns kPending, kBroken, or the length of a message that has completed, which ends the
  // request. The length means nothing for a send.
  virtual int64_t Test(Request& request) = 0;
  // Gives up on a request, which may still use its memory afterwards.
  virtual void Abandon(Request& request) = 0;

  // Returns why `Test` returned kBroken.
  virtual std::string fault() const = 0;
};

}  // namespace plait::internal

// Takes the address of an MPI_Comm, or null to start MPI and take its world. The caller owns the
// result. If that is null, `why` gets the reason.
extern "C" plait::internal::HostTransport* PlaitOpenMpi1(const void* communicator, size_t bytes,
                                                         const char** why);
