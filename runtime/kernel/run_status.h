// Tracks whether a run should continue, and if not, why.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>

#include <absl/status/status.h>

#include "plait/runtime/kernel/observer.h"

namespace plait::internal {

// Holds the first failure of a run, which every thread of the run sees. Later ones are ignored.
class RunStatus {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kPollInterval{100};

  void Reset(const RunOptions& options, Clock::time_point start);
  void RestartClock() { start_ = Clock::now(); }

  void Fail(std::string_view where, const absl::Status& status);

  // A run that spans processes calls `progress` whenever it checks for an interruption. Any failure
  // then counts as an interruption, since the other processes may have stopped.
  void SetProgress(std::function<void()> progress) { progress_ = std::move(progress); }

  // Returns whether the run has failed. An interruption is recorded as a failure at `where`.
  bool Stopped(std::string_view where) {
    if (interruptible_) [[unlikely]] {
      if (Interrupted()) FailIfOverdue(where);
    }
    return failed();
  }
  bool failed() const { return failed_.load(std::memory_order_relaxed); }

  bool interruptible() const { return interruptible_; }
  bool polls() const { return poll_ != nullptr; }
  // Calls `RunOptions::poll` if it is time to, and this thread is the one that called `Reset`.
  void PollIfDue() const;
  // Returns whether the deadline has passed or the caller has cancelled, even after a failure.
  bool Overdue() const {
    if (polls()) PollIfDue();
    return stop_.stop_requested() || (timeout_ && Clock::now() - start_ >= *timeout_);
  }
  // Returns whether the run should stop waiting for a device.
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
  std::function<void()> poll_;
  std::thread::id caller_;
  mutable Clock::time_point polled_at_;  // Only the caller's thread uses it.
  std::atomic<bool> failed_ = false;
  mutable std::mutex mutex_;
  absl::Status status_;
};

}  // namespace plait::internal
