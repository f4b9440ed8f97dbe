// Tidying up before Ctrl-C ends the process, with no signal handler.
#pragma once

#include <absl/status/status.h>

namespace plait::internal {

// While any of these exists on a thread, the thread blocks the signals that would end the process
// at once: SIGINT, SIGTERM, SIGHUP and SIGQUIT, unless the host handles or ignores them. One that
// came meanwhile takes effect when the last is destroyed. Other threads may still receive them.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

  // Returns an error if one of the signals is pending.
  static absl::Status Check();
};

}  // namespace plait::internal
