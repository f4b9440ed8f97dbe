// Whether a run is to go on, and if not, why.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>

#include <absl/status/status.h>

#include "plait/runtime/kernel/observer.h"

namespace plait::internal {

// The first failure of a run. It sticks, and every thread of the run sees it.
class RunStatus {
 public:
  using Clock = std::chrono::steady_clock;

  void Reset(const RunOptions& options, Clock::time_point start);
  void RestartClock() { start_ = Clock::now(); }

  void Fail(std::string_view where, const absl::Status& status);

  // A run that spans processes calls `progress` whenever it looks for an interruption. Any failure
  // then counts as one, since the other processes may have stopped.
  void SetProgress(std::function<void()> progress) { progress_ = std::move(progress); }

  // Whether the run has failed. Being interrupted is a failure at `where`.
  bool Stopped(std::string_view where) {
    if (interruptible_) [[unlikely]] {
      if (Interrupted()) FailIfOverdue(where);
    }
    return failed();
  }
  bool failed() const { return failed_.load(std::memory_order_relaxed); }

  bool interruptible() const { return interruptible_; }
  // Whether the deadline has passed or the caller has cancelled, whatever else has happened.
  bool Overdue() const {
    return stop_.stop_requested() || (timeout_ && Clock::now() - start_ >= *timeout_);
  }
  // Whether waiting for a device has lost its point.
  bool Interrupted() const {
    if (progress_) progress_();
    return (progress_ && failed()) || Overdue();
  }
  void FailIfOverdue(std::string_view where);

  absl::Status status() const;

 private:
  bool interruptible_ = false;
  std::function<void()> progress_;
  std::optional<std::chrono::duration<double>> timeout_;
  Clock::time_point start_;
  std::stop_token stop_;
  std::atomic<bool> failed_ = false;
  mutable std::mutex mutex_;
  absl::Status status_;
};

}  // namespace plait::internal
