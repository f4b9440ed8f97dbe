#include "plait/comm/process/process_group.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Returns the host's name, a zero byte, and the cores that this process may use.
std::string HostAndCores() {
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

std::shared_ptr<Coordinator> Coordinator::For(const std::optional<Processes>& processes) {
  if (processes && processes->size() > 1) return processes->group();
  return std::make_shared<Coordinator>();
}

void LeakOnPurpose(std::shared_ptr<const void> memory) {
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<const void>>;
  const std::scoped_lock lock(mutex);
  kept.push_back(std::move(memory));
}

ProcessGroup::ProcessGroup(std::unique_ptr<HostTransport> transport, ProcessOptions options)
    : transport_(std::move(transport)),
      rank_(transport_->rank()),
      size_(transport_->size()),
      options_(std::move(options)),
      exchange_(*transport_) {}

absl::StatusOr<std::shared_ptr<ProcessGroup>> ProcessGroup::Join(
    std::unique_ptr<HostTransport> transport, ProcessOptions options) {
  const auto release = [](const ProcessGroup* ended) {
    std::unique_ptr<const ProcessGroup> owned(ended);
    if (ended->abandoned_messages()) LeakOnPurpose(std::move(owned));
  };
  std::shared_ptr<ProcessGroup> group(new ProcessGroup(std::move(transport), std::move(options)),
                                      release);
  ABSL_ASSIGN_OR_RETURN(const auto places, group->Gather("joining", HostAndCores()));
  group->transport_->MakePrivate();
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

absl::StatusOr<std::vector<std::string>> ProcessGroup::Gather(Phase phase,
                                                              absl::StatusOr<std::string> text) {
  ABSL_RETURN_IF_ERROR(lost_);
  exchange_.Open(phase);
  exchange_.Announce(text.status(), text.ok() ? *text : "");
  std::optional<Backoff> overdue;
  Seconds reported{};
  Backoff last_asked;
  const auto cancelled = [&] {
    if (!options_.cancelled || last_asked.waited() < RunStatus::kPollInterval) return false;
    last_asked = {};
    return options_.cancelled();
  };
  for (const Backoff backoff; !exchange_.Poll(); backoff.Pause()) {
    if (IsLong(backoff.waited(), reported)) {
      ReportWait(exchange_.Silent(), reported = backoff.waited());
    }
    if (!overdue && (deadline_.Overdue() || cancelled())) overdue.emplace();
    if (exchange_.broken() || backoff.waited() > options_.patience ||
        (overdue && overdue->waited() > kGrace)) {
      return Lose(Unanswered(exchange_.Silent(), backoff.waited()));
    }
    transport_->Idle();
  }
  ABSL_RETURN_IF_ERROR(Conclude());
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = exchange_.text(rank);
  return texts;
}

absl::Status ProcessGroup::Compare(Phase phase, const absl::Status& status, Describe describe) {
  const Fingerprint fingerprint = status.ok() ? describe() : Fingerprint();
  std::string own;
  for (const auto& [name, value] : fingerprint) {
    const size_t start = own.size();
    own += value;
    std::replace(own.begin() + static_cast<ptrdiff_t>(start), own.end(), '\0', ' ');
    own += '\0';
  }
  using Text = absl::StatusOr<std::string>;
  ABSL_ASSIGN_OR_RETURN(const auto texts, Gather(phase, status.ok() ? Text(own) : Text(status)));
  const auto other =
      std::ranges::find_if(texts, [&](const auto& text) { return text != texts[0]; });
  if (other == texts.end()) {
    if (!own.empty()) last_compared_ = std::hash<std::string>()(own);
    return absl::OkStatus();
  }

  std::vector<std::string_view> first = absl::StrSplit(texts[0], '\0');
  std::vector<std::string_view> second = absl::StrSplit(*other, '\0');
  first.resize(fingerprint.size());
  second.resize(fingerprint.size());
  const auto [a, b] = std::ranges::mismatch(first, second);
  if (a == first.end()) return BadInput("the processes have different versions of Plait");
  return BadInput("the processes differ in ", fingerprint[a - first.begin()].first, ": rank 0 has ",
                  *a, ", but rank ", other - texts.begin(), " has ", *b);
}

absl::Status ProcessGroup::Leave(const absl::Status& status) {
  const absl::Status agreed = Agree(StatusExchange::kLeaving, status);
  if (!abandoned_messages() && !std::exchange(closed_, true)) {
    transport_->Close();
    lost_ = absl::FailedPreconditionError("this process has left the others");
  }
  return status.ok() ? agreed : status;
}

absl::Status ProcessGroup::Conclude() {
  absl::Status status = exchange_.Result();
  if (exchange_.heard_of_leaving()) {
    lost_ = absl::FailedPreconditionError("another process has left");
  }
  if (exchange_.split_by_run()) Lose(status).IgnoreError();
  return status;
}

absl::Status ProcessGroup::Lose(const absl::Status& why) {
  exchange_.Abandon();
  lost_ = absl::UnavailableError(
      absl::StrCat("the processes can no longer work together: ", why.message()));
  return why;
}

bool ProcessGroup::IsLong(Seconds waited, Seconds reported) const {
  return options_.on_long_wait && waited > std::max(options_.long_wait, 2 * reported);
}

void ProcessGroup::ReportWait(std::span<const int> ranks, Seconds waited) const {
  options_.on_long_wait(
      absl::StrCat("rank ", rank_, " has waited ", InTenths(waited), " s for ", NameRanks(ranks)));
}

absl::Status ProcessGroup::Unanswered(std::span<const int> ranks, Seconds waited) const {
  const std::string who = NameRanks(ranks);
  const std::string fault = transport_->fault();
  return absl::UnavailableError(
      fault.empty() ? absl::StrCat(who, " did not answer in ", InTenths(waited), " s")
                    : absl::StrCat("a connection failed while waiting for ", who, ": ", fault));
}

}  // namespace plait::internal
