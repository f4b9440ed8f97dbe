// Implements the messenger for a process group.
#include <algorithm>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "plait/comm/process/process_group.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

// After a failure every message is still sent, but empty, so all processes drain and the next run
// works. The run must hold the group's lock.
class RunMessages final : public Messenger {
 public:
  explicit RunMessages(ProcessGroup& group) : group_(group) {}

  absl::Status Begin(const Executable& executable, RunStatus& run_status) override {
    ABSL_RETURN_IF_ERROR(group_.lost_);
    run_status_ = &run_status;
    const auto& messages = executable.messages();
    if (queues_.size() < messages.size()) {
      queues_.resize(messages.size(), {.requests = RequestList(*group_.transport_)});
    }
    for (size_t comp_node = 0; comp_node < queues_.size(); ++comp_node) {
      Queue& queue = queues_[comp_node];
      if (comp_node < messages.size()) queue.messages = messages[comp_node];
      queue.requests.Clear();
      queue.ends.clear();
    }
    waiting_ = overdue_ = std::nullopt;
    last_progress_ = {};
    failed_elsewhere_ = false;
    running_ = true;
    group_.exchange_.Open(StatusExchange::kRunning);
    return absl::OkStatus();
  }

  void Post(int comp_node, std::span<std::byte* const> slots) override {
    const std::scoped_lock lock(mutex_);
    if (!given_up_.ok()) return;
    Queue& queue = queues_[comp_node];
    const Executable::Message& message = queue.messages[queue.ends.size()];
    const int tag = StatusExchange::kFirstFreeTag + message.channel;
    std::byte* data = slots[message.address.slot] + message.address.offset;
    if (message.incoming) {
      queue.requests.Receive(message.process, tag, data, message.bytes);
    } else if (run_status_->failed()) {
      queue.requests.SendEmpty(message.process, tag, message.bytes);
    } else {
      queue.requests.Send(message.process, tag, data, message.bytes);
    }
    queue.ends.push_back(queue.requests.posted());
  }

  bool Await(int comp_node, int count) override {
    const std::scoped_lock lock(mutex_);
    Queue& queue = queues_[comp_node];
    for (int poll = 0; poll < kPollsAtOnce; ++poll) {
      if (!given_up_.ok()) return true;
      if (!queue.requests.Test(queue.ends[count - 1])) continue;
      waiting_.reset();
      ShareFailures();
      return true;
    }
    PollAll();
    KeepWaiting();
    return false;
  }

  void Progress() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && running_ && given_up_.ok() && last_progress_.waited() > kProgressInterval) {
      last_progress_ = {};
      waiting_.reset();
      PollAll();
    }
  }

  absl::Status End() override {
    running_ = false;
    ShareFailures();
    group_.exchange_.Announce(absl::OkStatus());
    for (int poll = 1; given_up_.ok() && !PollAll(); ++poll) {
      if (poll % kPollsAtOnce == 0) KeepWaiting();
    }
    return given_up_.ok() ? group_.Conclude() : given_up_;
  }

 private:
  static constexpr std::chrono::microseconds kProgressInterval{250};
  static constexpr int kPollsAtOnce = 32;

  // Holds the messages of one comp node.
  struct Queue {
    std::span<const Executable::Message> messages;
    RequestList requests;
    std::vector<int> ends;  // For each posted message, it counts the requests up to its last.
  };

  bool PollAll() {
    bool ended = group_.exchange_.Poll();
    for (Queue& queue : queues_) ended = queue.requests.TestAll() && ended;
    ShareFailures();
    return ended;
  }

  // Only a failure of this process's own is announced, so that the result names the cause.
  void ShareFailures() {
    const auto got_empty = [](const Queue& queue) { return queue.requests.got_empty(); };
    if (run_status_->failed()) {
      if (!failed_elsewhere_) group_.exchange_.Announce(run_status_->status());
    } else if (group_.exchange_.heard_of_failure() || std::ranges::any_of(queues_, got_empty)) {
      failed_elsewhere_ = true;
      run_status_->Fail("another process", absl::AbortedError("it failed"));
      group_.exchange_.Announce(absl::OkStatus());
    }
  }

  // Pauses, or gives up, after a poll that found something still in flight.
  void KeepWaiting() {
    StatusExchange& exchange = group_.exchange_;
    if (exchange.split_by_run()) return GiveUp(exchange.Result());
    const auto stuck = std::ranges::find_if(queues_, [](const Queue& queue) {
      return queue.requests.ended() < queue.requests.posted();
    });
    std::string_view where = "the end of the run";
    if (stuck != queues_.end()) {
      const auto end = std::ranges::upper_bound(stuck->ends, stuck->requests.ended());
      where = stuck->messages[end - stuck->ends.begin()].label;
    }
    run_status_->FailIfOverdue(where);
    if (!waiting_) {
      waiting_.emplace();
      reported_ = {};
    }
    if (group_.IsLong(waiting_->waited(), reported_)) {
      group_.ReportWait(
          stuck == queues_.end() ? exchange.Silent() : std::vector{stuck->requests.awaited()},
          reported_ = waiting_->waited());
    }
    const bool impatient = waiting_->waited() > group_.options_.patience;
    if (impatient && !run_status_->failed()) {
      run_status_->Fail(where,
                        absl::DeadlineExceededError("another process kept it waiting too long"));
    }
    if (!overdue_ && (impatient || run_status_->Overdue() || exchange.heard_of_deadline())) {
      overdue_.emplace();
    }

    const bool broken = exchange.broken() || (stuck != queues_.end() && stuck->requests.broken());
    const bool late =
        overdue_ && std::min(overdue_->waited(), waiting_->waited()) > ProcessGroup::kGrace;
    if (!broken && !late) {
      group_.transport_->Idle();
      return waiting_->Pause();
    }
    // Processes that were only waiting, like this one, have announced their status by now.
    std::vector<int> silent = exchange.Silent();
    if (stuck != queues_.end() && (silent.empty() || broken)) silent = {stuck->requests.awaited()};
    GiveUp(Annotate(where, group_.Unanswered(silent, waiting_->waited())));
  }

  void GiveUp(const absl::Status& why) {
    run_status_->Fail("waiting", why);
    group_.exchange_.Announce(absl::IsUnavailable(why) ? why : absl::OkStatus());
    for (Queue& queue : queues_) queue.requests.Abandon();
    given_up_ = group_.Lose(why);
  }

  ProcessGroup& group_;
  RunStatus* run_status_ = nullptr;
  std::mutex mutex_;
  std::vector<Queue> queues_;  // Indexed by comp node.
  Backoff last_progress_;
  std::optional<Backoff> waiting_;
  ProcessGroup::Seconds reported_{};  // This is how long that wait was when it was last reported.
  std::optional<Backoff> overdue_;
  bool running_ = false;
  bool failed_elsewhere_ = false;
  absl::Status given_up_;
};

std::unique_ptr<Messenger> ProcessGroup::NewMessenger() {
  return std::make_unique<RunMessages>(*this);
}

}  // namespace plait::internal
