// Declares what the executor needs from other processes. comm/process implements it.
#pragma once

#include <span>

#include <absl/status/status.h>

#include "plait/runtime/exec/executable.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

// Carries the messages of one run at a time between the CPU comp nodes of different processes, and
// ends the run with the same status in all of them. Any thread of the run may call it.
class Messenger {
 public:
  virtual ~Messenger() = default;

  // Starts a run. Failures are reported to `run_status` until `End`.
  virtual absl::Status Begin(const Executable& executable, RunStatus& run_status) = 0;
  // Starts the comp node's next send or receive.
  virtual void Post(int comp_node, std::span<std::byte* const> slots) = 0;
  // Returns whether the comp node's first `count` messages have completed or been given up. It
  // waits only briefly, since the peer may be waiting for another comp node of this process.
  virtual bool Await(int comp_node, int count) = 0;
  // Keeps messages moving during a long kernel, and fails the run if another process has failed.
  virtual void Progress() = 0;
  // Waits for the other processes, and returns the status that all of them get.
  virtual absl::Status End() = 0;
};

}  // namespace plait::internal
