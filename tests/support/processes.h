// Runs threads that stand in for processes.
#pragma once

#include <functional>
#include <vector>

#include "plait/plait.h"

namespace plait::test {

// Calls `body` on a thread for each process, and returns their statuses. A message is read from its
// sender's memory as late as can be, and no send ends before it is received.
std::vector<absl::Status> InProcesses(int count,
                                      const std::function<absl::Status(const Processes&)>& body,
                                      const ProcessOptions& options = {std::chrono::seconds(60)});

}  // namespace plait::test
