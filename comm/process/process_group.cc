#include "plait/comm/process/process_group.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// The host's name, a zero byte, and the cores that this process may use.
std::string Whereabouts() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  return std::string(host.data()) + '\0' +
         std::string(reinterpret_cast<char*>(&cores), sizeof(cores));
}

std::string NameRanks(std::span<const int> ranks) {
  if (ranks.empty()) return "another process";
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
}

double InTenths(ProcessGroup::Seconds time) { return std::round(time.count() * 10) / 10; }

}  // namespace

void KeepForEver(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<const void>>;
  const std::scoped_lock lock(mutex);
  kept.push_back(std::move(memory));
}

ProcessGroup::ProcessGroup(std::unique_ptr<Wire> wire, Patience patience)
    : wire_(std::move(wire)),
      rank_(wire_->rank()),
      size_(wire_->size()),
      patience_(std::move(patience)),
      round_(*wire_) {}

absl::StatusOr<std::shared_ptr<ProcessGroup>> ProcessGroup::Join(std::unique_ptr<Wire> wire,
                                                                 Patience patience) {
  const auto release = [](const ProcessGroup* ended) {
    std::unique_ptr<const ProcessGroup> owned(ended);
    if (ended->abandoned_messages()) KeepForEver(std::move(owned));
  };
  std::shared_ptr<ProcessGroup> group(new ProcessGroup(std::move(wire), std::move(patience)),
                                      release);
  ABSL_ASSIGN_OR_RETURN(const auto places, group->Gather(Topic::kJoining, Whereabouts()));
  group->wire_->MakePrivate();
  for (const std::string& place : places) {
    group->hosts_.push_back(place.substr(0, place.find('\0')));
  }
  group->sharing_cores_ = static_cast<int>(std::ranges::count(places, places[group->rank_]));
  return group;
}

int ProcessGroup::HostRankOf(int rank) const {
  return static_cast<int>(std::count(hosts_.begin(), hosts_.begin() + rank, hosts_[rank]));
}

int ProcessGroup::HostSizeOf(int rank) const {
  return static_cast<int>(std::ranges::count(hosts_, hosts_[rank]));
}

absl::StatusOr<std::vector<std::string>> ProcessGroup::Gather(Topic topic,
                                                              absl::StatusOr<std::string> text) {
  ABSL_RETURN_IF_ERROR(lost_);
  round_.Open(topic);
  round_.Announce(text.status(), text.ok() ? *text : "");
  std::optional<Vigil> overdue;
  Seconds reported{};
  for (const Vigil vigil; !round_.Poll(); vigil.Pause()) {
    if (IsLong(vigil.waited(), reported)) ReportWait(round_.Silent(), reported = vigil.waited());
    if (!overdue && bound_.Overdue()) overdue.emplace();
    if (round_.broken() || vigil.waited() > patience() || (overdue && overdue->waited() > kGrace)) {
      return Lose(Unanswered(round_.Silent(), vigil.waited()));
    }
  }
  ABSL_RETURN_IF_ERROR(Conclude());
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = round_.text(rank);
  return texts;
}

absl::Status ProcessGroup::Agree(Topic topic, const absl::Status& status, const Facts& facts) {
  std::string own;
  for (const auto& [name, value] : facts) {
    const size_t start = own.size();
    own += value;
    std::replace(own.begin() + static_cast<ptrdiff_t>(start), own.end(), '\0', ' ');
    own += '\0';
  }
  using Text = absl::StatusOr<std::string>;
  ABSL_ASSIGN_OR_RETURN(const auto texts, Gather(topic, status.ok() ? Text(own) : Text(status)));
  const auto other =
      std::ranges::find_if(texts, [&](const auto& text) { return text != texts[0]; });
  if (other == texts.end()) return absl::OkStatus();

  std::vector<std::string_view> first = absl::StrSplit(texts[0], '\0');
  std::vector<std::string_view> second = absl::StrSplit(*other, '\0');
  first.resize(facts.size());
  second.resize(facts.size());
  const auto [a, b] = std::ranges::mismatch(first, second);
  if (a == first.end()) return BadInput("the processes have different versions of Plait");
  return BadInput("the processes differ in ", facts[a - first.begin()].first, ": rank 0 has ", *a,
                  ", but rank ", other - texts.begin(), " has ", *b);
}

absl::Status ProcessGroup::Spread(std::span<const Parcel> parcels) {
  ABSL_RETURN_IF_ERROR(lost_);
  Letters letters(*wire_);
  for (const auto& [owner, data, bytes] : parcels) {
    if (owner != rank_) letters.Receive(owner, Round::kFirstFreeTag, data, bytes);
    for (int rank = 0; owner == rank_ && rank < size_; ++rank) {
      if (rank != rank_) letters.Send(rank, Round::kFirstFreeTag, data, bytes);
    }
  }
  Seconds reported{};
  for (const Vigil vigil; !letters.TestAll(); vigil.Pause()) {
    if (IsLong(vigil.waited(), reported)) {
      ReportWait(std::array{letters.awaited()}, reported = vigil.waited());
    }
    if (!letters.broken() && vigil.waited() <= patience()) continue;
    const absl::Status why = Unanswered(std::array{letters.awaited()}, vigil.waited());
    letters.Abandon();
    return Lose(why);
  }
  return absl::OkStatus();
}

absl::Status ProcessGroup::Leave(const absl::Status& status) {
  const absl::Status agreed = Agree(Topic::kLeaving, status);
  if (!abandoned_messages() && !std::exchange(closed_, true)) {
    wire_->Close();
    lost_ = absl::FailedPreconditionError("this process has left the others");
  }
  return status.ok() ? agreed : status;
}

absl::Status ProcessGroup::Conclude() {
  absl::Status verdict = round_.Verdict();
  if (round_.heard_of_leaving()) lost_ = absl::FailedPreconditionError("another process has left");
  if (round_.split_by_run()) Lose(verdict).IgnoreError();
  return verdict;
}

absl::Status ProcessGroup::Lose(const absl::Status& why) {
  round_.Abandon();
  lost_ = absl::UnavailableError(
      absl::StrCat("the processes can no longer work together: ", why.message()));
  return why;
}

bool ProcessGroup::IsLong(Seconds waited, Seconds reported) const {
  return patience_.on_long_wait && waited > std::max(patience_.long_wait, 2 * reported);
}

void ProcessGroup::ReportWait(std::span<const int> ranks, Seconds waited) const {
  patience_.on_long_wait(
      absl::StrCat("rank ", rank_, " has waited ", InTenths(waited), " s for ", NameRanks(ranks)));
}

absl::Status ProcessGroup::Unanswered(std::span<const int> ranks, Seconds waited) const {
  const std::string who = NameRanks(ranks);
  const std::string fault = wire_->fault();
  return absl::UnavailableError(
      fault.empty() ? absl::StrCat(who, " did not answer in ", InTenths(waited), " s")
                    : absl::StrCat("MPI failed while waiting for ", who, ": ", fault));
}

}  // namespace plait::internal
