// A timeline of runs.
#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "plait/runtime/kernel/observer.h"

namespace plait {

// Records each step of the runs that it observes, which must not overlap.
class Trace final : public Observer {
 public:
  void Before(const Step& step) override;
  void After(const Step& step) override;

  // Writes the Trace Event format, which Perfetto opens, with a track for each comp node.
  absl::Status Save(const std::string& path) const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Span {
    std::string kernel;
    std::string node;
    Clock::time_point begin;
    Clock::time_point end;
  };

  mutable std::mutex mutex_;
  std::vector<std::vector<Span>> tracks_;
};

}  // namespace plait
