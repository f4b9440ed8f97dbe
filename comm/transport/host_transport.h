// Messages between processes. The optional MPI part provides them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace plait::internal {

// Messages with one sender, receiver and tag arrive in order. No call waits for another process
// unless it says so, and one thread at a time makes them.
class HostTransport {
 public:
  static constexpr int64_t kLongestMessage = 1 << 30;
  static constexpr int64_t kPending = -1;
  static constexpr int64_t kBroken = -2;

  using Request = uint64_t;

  virtual ~HostTransport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Waits for all. Until then the wire is the host program's too, and has only tags 0 and 1.
  virtual void MakePrivate() = 0;
  // Waits for all.
  virtual void Close() = 0;

  virtual Request Send(int to, int tag, const std::byte* data, int64_t bytes) = 0;
  virtual Request Receive(int from, int tag, std::byte* data, int64_t room) = 0;

  // The length of a received message, which ends the request. That of a sent one means nothing.
  virtual int64_t Test(Request& request) = 0;
  // Its memory may still be used afterwards.
  virtual void Abandon(Request& request) = 0;

  // What made `Test` return kBroken.
  virtual std::string fault() const = 0;
};

}  // namespace plait::internal

// Takes the address of an MPI_Comm, or null to start MPI and take its world. The result is the
// caller's; if it is null, `why` says why.
extern "C" plait::internal::HostTransport* PlaitOpenMpi1(const void* communicator, size_t bytes,
                                                         const char** why);
