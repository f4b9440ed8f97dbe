#include "plait/runtime/kernel/run_status.h"

#include "plait/runtime/base/status.h"

namespace plait::internal {

void RunStatus::Reset(const RunOptions& options, Clock::time_point start) {
  timeout_ = options.timeout;
  stop_ = options.stop;
  poll_ = options.poll;
  caller_ = std::this_thread::get_id();
  interruptible_ = timeout_ || stop_.stop_possible() || progress_ || poll_;
  start_ = polled_at_ = start;
  failed_ = false;
  status_ = absl::OkStatus();
}

void RunStatus::PollIfDue() const {
  if (std::this_thread::get_id() != caller_ || Clock::now() - polled_at_ < kPollInterval) return;
  poll_();
  polled_at_ = Clock::now();
}

void RunStatus::Fail(std::string_view where, const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  if (!failed_.exchange(true)) status_ = Annotate(where, status);
}

absl::Status RunStatus::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

void RunStatus::FailIfOverdue(std::string_view where) {
  if (failed_ || !Overdue()) return;
  if (stop_.stop_requested() || !timeout_) {
    return Fail(where, absl::CancelledError("the run was cancelled"));
  }
  Fail(where, absl::DeadlineExceededError(
                  absl::StrCat("the run passed its timeout of ", timeout_->count(), " s")));
}

}  // namespace plait::internal
