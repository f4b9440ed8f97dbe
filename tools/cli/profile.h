// Where the time of a run goes.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "plait/plait.h"

namespace plait::cli {

// A profile adds up the steps of the runs that it observes, which must not overlap.
class Profile final : public Observer {
 public:
  void Before(const Step& step) override;
  void After(const Step& step) override;

  // Returns a row for each operator and kernel, the slowest first, with the mean over `runs`.
  std::string Format(int runs) const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Total {
    int64_t calls = 0;
    double milliseconds = 0;
  };

  std::mutex mutex_;
  std::map<int, Clock::time_point> started_;  // The key is the comp node.
  std::map<std::pair<std::string, std::string>, Total> totals_;
};

}  // namespace plait::cli
