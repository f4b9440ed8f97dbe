// Tidying up before Ctrl-C ends the process, with no signal handler.
#pragma once

#include <absl/status/status.h>

namespace plait::internal {

// While any of these lives on a thread, the thread blocks the signals that would end the process
// at once: SIGINT, SIGTERM, SIGHUP and SIGQUIT, unless the host handles or ignores them. One that
// came meanwhile takes effect when the last is destroyed. Other threads may still receive them.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

  // An error if one of them is waiting.
  static absl::Status Check();
};

}  // namespace plait::internal
