// Defines the context that a kernel is given each time it runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

class RunStatus;
class Streams;
class ThreadPool;

// Locates an operand's first element, `offset` bytes into the memory that a run binds to `slot`.
struct Address {
  int slot;
  int64_t offset;
};

// Describes one execution of one kernel. Up to `team` threads work on it. Each thread has an index,
// its lane, and scratch memory of its own.
struct KernelContext {
  template <class T = std::byte>
  const T* input(int index) const {
    return reinterpret_cast<const T*>(Locate(inputs[index]));
  }
  template <class T = std::byte>
  T* output(int index) const {
    return reinterpret_cast<T*>(Locate(outputs[index]));
  }
  template <class T = std::byte>
  T* scratch(int lane) const {
    return reinterpret_cast<T*>(Locate(*scratch_address) + lane * scratch_bytes);
  }

  // Calls `body(begin, end, lane)` for each range of `grain` indices below `count`. The ranges
  // never vary but their lanes do, so results must not depend on the lane.
  template <class Body>
  void ParallelFor(int64_t count, int64_t grain, const Body& body) const {
    if (count > grain) {
      Share(count, grain, body);
    } else if (count > 0) {
      body(int64_t{0}, count, 0);
    }
  }

  // Returns whether the run has failed or timed out. `ParallelFor` checks this between ranges.
  bool stopped() const;

  // Fails the run with `status`, prefixed with the name of the kernel's node.
  void Fail(const absl::Status& status) const;

  std::byte* Locate(const Address& address) const { return slots[address.slot] + address.offset; }

  std::byte* const* slots;
  const Address* inputs;
  const Address* outputs;
  const Address* scratch_address;
  int64_t scratch_bytes;
  int team;
  ThreadPool* pool;
  RunStatus* run_status;
  std::string_view label;
  Streams* streams;  // It is null if the run has no GPU.
  int queue;

 private:
  void Share(int64_t count, int64_t grain,
             absl::FunctionRef<void(int64_t, int64_t, int)> body) const;
};

// Returns how many items of `elements` each make a range that is worth giving to another thread.
constexpr int64_t GrainFor(int64_t elements) {
  constexpr int64_t kRangeElements = 1 << 15;
  return elements >= kRangeElements ? 1 : kRangeElements / (elements > 0 ? elements : 1);
}

}  // namespace plait::internal
