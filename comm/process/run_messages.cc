#include "plait/comm/process/run_messages.h"

#include <algorithm>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr std::chrono::microseconds kWatchInterval(250);
constexpr int kPollsAtOnce = 32;

}  // namespace

void Traffic::Load(const Executable& executable) {
  lanes_.resize(executable.messages().size(), {.letters = Letters(group_.wire())});
  for (int comp_node = 0; Lane& lane : lanes_) {
    lane.messages = executable.messages()[comp_node++];
    lane.letters.Reserve(lane.messages.empty() ? 0 : lane.messages.back().letters);
  }
}

absl::Status Traffic::Begin() {
  ABSL_RETURN_IF_ERROR(group_.lost());
  for (Lane& lane : lanes_) {
    lane.letters.Clear();
    lane.next = 0;
  }
  waiting_ = overdue_ = std::nullopt;
  last_watch_ = {};
  failed_elsewhere_ = false;
  moving_ = true;
  group_.round().Open(Topic::kRunning);
  return absl::OkStatus();
}

void Traffic::Post(int comp_node, std::span<std::byte* const> slots) {
  const std::scoped_lock lock(mutex_);
  if (!given_up_.ok()) return;
  Lane& lane = lanes_[comp_node];
  const Executable::Message& message = lane.messages[lane.next++];
  const int tag = Round::kFirstFreeTag + message.channel;
  std::byte* data = slots[message.address.slot] + message.address.offset;
  if (message.incoming) {
    lane.letters.Receive(message.process, tag, data, message.bytes);
  } else if (outcome_.failed()) {
    lane.letters.SendBlank(message.process, tag, message.bytes);
  } else {
    lane.letters.Send(message.process, tag, data, message.bytes);
  }
}

bool Traffic::Await(int comp_node, int letters) {
  const std::scoped_lock lock(mutex_);
  Letters& lane = lanes_[comp_node].letters;
  for (int poll = 0; poll < kPollsAtOnce; ++poll) {
    if (!given_up_.ok()) return true;
    if (!lane.Test(letters)) continue;
    waiting_.reset();
    ShareNews();
    return true;
  }
  PollAll();
  KeepWaiting();
  return false;
}

bool Traffic::Watch() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && moving_ && given_up_.ok() && last_watch_.waited() > kWatchInterval) {
    last_watch_ = {};
    waiting_.reset();
    PollAll();
  }
  return outcome_.failed();
}

absl::Status Traffic::End() {
  moving_ = false;
  ShareNews();
  group_.round().Announce(absl::OkStatus());
  for (int poll = 1; given_up_.ok() && !PollAll(); ++poll) {
    if (poll % kPollsAtOnce == 0) KeepWaiting();
  }
  return given_up_.ok() ? group_.Conclude() : given_up_;
}

bool Traffic::PollAll() {
  bool ended = group_.round().Poll();
  for (Lane& lane : lanes_) ended = lane.letters.TestAll() && ended;
  ShareNews();
  return ended;
}

// Only a failure of this process's own is announced, so that the verdict names the cause.
void Traffic::ShareNews() {
  const auto got_blank = [](const Lane& lane) { return lane.letters.got_blank(); };
  if (outcome_.failed()) {
    if (!failed_elsewhere_) group_.round().Announce(outcome_.status());
  } else if (group_.round().heard_of_failure() || std::ranges::any_of(lanes_, got_blank)) {
    failed_elsewhere_ = true;
    outcome_.Fail("another process", absl::AbortedError("it failed"));
    group_.round().Announce(absl::OkStatus());
  }
}

void Traffic::KeepWaiting() {
  Round& round = group_.round();
  if (round.split_by_run()) return GiveUp(round.Verdict());
  const auto stuck = std::ranges::find_if(
      lanes_, [](const Lane& lane) { return lane.letters.ended() < lane.letters.posted(); });
  std::string_view where = "the end of the run";
  if (stuck != lanes_.end()) {
    where = std::ranges::upper_bound(stuck->messages, stuck->letters.ended(), {},
                                     &Executable::Message::letters)
                ->label;
  }
  outcome_.FailIfOverdue(where);
  if (!waiting_) {
    waiting_.emplace();
    reported_ = {};
  }
  if (group_.IsLong(waiting_->waited(), reported_)) {
    group_.ReportWait(
        stuck == lanes_.end() ? round.Silent() : std::vector{stuck->letters.awaited()},
        reported_ = waiting_->waited());
  }
  const bool impatient = waiting_->waited() > group_.patience();
  if (impatient && !outcome_.failed()) {
    outcome_.Fail(where, absl::DeadlineExceededError("another process kept it waiting too long"));
  }
  if (!overdue_ && (impatient || outcome_.Overdue() || round.heard_of_deadline())) {
    overdue_.emplace();
  }

  const bool broken = round.broken() || (stuck != lanes_.end() && stuck->letters.broken());
  const bool late =
      overdue_ && std::min(overdue_->waited(), waiting_->waited()) > ProcessGroup::kGrace;
  if (!broken && !late) return waiting_->Pause();
  // Those that were only waiting too have said so by now.
  std::vector<int> silent = round.Silent();
  if (stuck != lanes_.end() && (silent.empty() || broken)) silent = {stuck->letters.awaited()};
  GiveUp(Within(where, group_.Unanswered(silent, waiting_->waited())));
}

void Traffic::GiveUp(const absl::Status& why) {
  outcome_.Fail("waiting", why);
  group_.round().Announce(absl::IsUnavailable(why) ? why : absl::OkStatus());
  for (Lane& lane : lanes_) lane.letters.Abandon();
  given_up_ = group_.Lose(why);
}

}  // namespace plait::internal
