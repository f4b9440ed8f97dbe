#include "plait/comm/process/run_messages.h"

#include <algorithm>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr std::chrono::microseconds kWatchInterval(250);
constexpr int kPollsAtOnce = 32;

}  // namespace

void RunMessages::Load(const Executable& executable) {
  lanes_.resize(executable.messages().size(), {.requests = RequestList(group_.transport())});
  for (int comp_node = 0; Lane& lane : lanes_) {
    lane.messages = executable.messages()[comp_node++];
    lane.requests.Reserve(lane.messages.empty() ? 0 : lane.messages.back().requests);
  }
}

absl::Status RunMessages::Begin() {
  ABSL_RETURN_IF_ERROR(group_.lost());
  for (Lane& lane : lanes_) {
    lane.requests.Clear();
    lane.next = 0;
  }
  waiting_ = overdue_ = std::nullopt;
  last_watch_ = {};
  failed_elsewhere_ = false;
  moving_ = true;
  group_.exchange().Open(Phase::kRunning);
  return absl::OkStatus();
}

void RunMessages::Post(int comp_node, std::span<std::byte* const> slots) {
  const std::scoped_lock lock(mutex_);
  if (!given_up_.ok()) return;
  Lane& lane = lanes_[comp_node];
  const Executable::Message& message = lane.messages[lane.next++];
  const int tag = StatusExchange::kFirstFreeTag + message.channel;
  std::byte* data = slots[message.address.slot] + message.address.offset;
  if (message.incoming) {
    lane.requests.Receive(message.process, tag, data, message.bytes);
  } else if (run_status_.failed()) {
    lane.requests.SendBlank(message.process, tag, message.bytes);
  } else {
    lane.requests.Send(message.process, tag, data, message.bytes);
  }
}

bool RunMessages::Await(int comp_node, int requests) {
  const std::scoped_lock lock(mutex_);
  RequestList& lane = lanes_[comp_node].requests;
  for (int poll = 0; poll < kPollsAtOnce; ++poll) {
    if (!given_up_.ok()) return true;
    if (!lane.Test(requests)) continue;
    waiting_.reset();
    ShareNews();
    return true;
  }
  PollAll();
  KeepWaiting();
  return false;
}

bool RunMessages::Watch() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && moving_ && given_up_.ok() && last_watch_.waited() > kWatchInterval) {
    last_watch_ = {};
    waiting_.reset();
    PollAll();
  }
  return run_status_.failed();
}

absl::Status RunMessages::End() {
  moving_ = false;
  ShareNews();
  group_.exchange().Announce(absl::OkStatus());
  for (int poll = 1; given_up_.ok() && !PollAll(); ++poll) {
    if (poll % kPollsAtOnce == 0) KeepWaiting();
  }
  return given_up_.ok() ? group_.Conclude() : given_up_;
}

bool RunMessages::PollAll() {
  bool ended = group_.exchange().Poll();
  for (Lane& lane : lanes_) ended = lane.requests.TestAll() && ended;
  ShareNews();
  return ended;
}

// Only a failure of this process's own is announced, so that the verdict names the cause.
void RunMessages::ShareNews() {
  const auto got_blank = [](const Lane& lane) { return lane.requests.got_blank(); };
  if (run_status_.failed()) {
    if (!failed_elsewhere_) group_.exchange().Announce(run_status_.status());
  } else if (group_.exchange().heard_of_failure() || std::ranges::any_of(lanes_, got_blank)) {
    failed_elsewhere_ = true;
    run_status_.Fail("another process", absl::AbortedError("it failed"));
    group_.exchange().Announce(absl::OkStatus());
  }
}

void RunMessages::KeepWaiting() {
  StatusExchange& exchange = group_.exchange();
  if (exchange.split_by_run()) return GiveUp(exchange.Verdict());
  const auto stuck = std::ranges::find_if(
      lanes_, [](const Lane& lane) { return lane.requests.ended() < lane.requests.posted(); });
  std::string_view where = "the end of the run";
  if (stuck != lanes_.end()) {
    where = std::ranges::upper_bound(stuck->messages, stuck->requests.ended(), {},
                                     &Executable::Message::requests)
                ->label;
  }
  run_status_.FailIfOverdue(where);
  if (!waiting_) {
    waiting_.emplace();
    reported_ = {};
  }
  if (group_.IsLong(waiting_->waited(), reported_)) {
    group_.ReportWait(
        stuck == lanes_.end() ? exchange.Silent() : std::vector{stuck->requests.awaited()},
        reported_ = waiting_->waited());
  }
  const bool impatient = waiting_->waited() > group_.patience();
  if (impatient && !run_status_.failed()) {
    run_status_.Fail(where,
                     absl::DeadlineExceededError("another process kept it waiting too long"));
  }
  if (!overdue_ && (impatient || run_status_.Overdue() || exchange.heard_of_deadline())) {
    overdue_.emplace();
  }

  const bool broken = exchange.broken() || (stuck != lanes_.end() && stuck->requests.broken());
  const bool late =
      overdue_ && std::min(overdue_->waited(), waiting_->waited()) > ProcessGroup::kGrace;
  if (!broken && !late) return waiting_->Pause();
  // Those that were only waiting too have said so by now.
  std::vector<int> silent = exchange.Silent();
  if (stuck != lanes_.end() && (silent.empty() || broken)) silent = {stuck->requests.awaited()};
  GiveUp(Annotate(where, group_.Unanswered(silent, waiting_->waited())));
}

void RunMessages::GiveUp(const absl::Status& why) {
  run_status_.Fail("waiting", why);
  group_.exchange().Announce(absl::IsUnavailable(why) ? why : absl::OkStatus());
  for (Lane& lane : lanes_) lane.requests.Abandon();
  given_up_ = group_.Lose(why);
}

}  // namespace plait::internal
