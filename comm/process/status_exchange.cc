#include "plait/comm/process/status_exchange.h"

#include <algorithm>
#include <cstddef>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr int kHeaderTag = 0;
constexpr int kTextTag = 1;

template <class T>
std::byte* BytesAt(T* object) {
  return reinterpret_cast<std::byte*>(object);
}

}  // namespace

StatusExchange::StatusExchange(HostTransport& transport)
    : transport_(transport), ranks_(transport.size(), {RequestList(transport)}) {}

void StatusExchange::Open(Phase phase) {
  phase_ = phase;
  heard_of_failure_ = heard_of_deadline_ = heard_of_leaving_ = split_by_run_ = false;
  for (int rank = 0; RankStatus& entry : ranks_) {
    entry.requests.Clear();
    entry.here = false;
    if (rank != transport_.rank()) {
      entry.requests.Receive(rank, kHeaderTag, BytesAt(&entry.header), sizeof(Header));
    }
    ++rank;
  }
}

void StatusExchange::Announce(const absl::Status& status, std::string_view text) {
  RankStatus& own = ranks_[transport_.rank()];
  if (own.here) return;
  own.here = true;
  own.text = status.ok() ? text : status.message();
  Header& header = own.header;
  header.length = std::ssize(own.text);
  header.code = status.raw_code();
  header.phase_text = {};
  phase_.copy(header.phase_text.data(), header.phase_text.size() - 1);
  const auto start =
      static_cast<int64_t>(own.text.copy(header.text_start.data(), header.text_start.size()));
  const int64_t used = int64_t{offsetof(Header, text_start)} + start;
  for (int rank = 0; rank < Count(ranks_); ++rank) {
    if (rank == transport_.rank()) continue;
    own.requests.Send(rank, kHeaderTag, BytesAt(&header), used);
    own.requests.Send(rank, kTextTag, BytesAt(own.text.data()) + start, header.length - start);
  }
}

void StatusExchange::Receive(int rank) {
  RankStatus& entry = ranks_[rank];
  if (entry.here || !entry.requests.TestAll()) return;
  if (entry.requests.posted() == 1) {
    const Header& header = entry.header;
    const int64_t start = std::min(header.length, std::ssize(header.text_start));
    entry.text.assign(header.text_start.data(), start).resize(header.length);
    entry.requests.Receive(rank, kTextTag, BytesAt(entry.text.data()) + start,
                           header.length - start);
    if (!entry.requests.TestAll()) return;
  }
  entry.here = true;
  const auto code = static_cast<absl::StatusCode>(entry.header.code);
  heard_of_failure_ |= code != absl::StatusCode::kOk;
  heard_of_deadline_ |=
      code == absl::StatusCode::kDeadlineExceeded || code == absl::StatusCode::kCancelled;
  entry.header.phase_text.back() = '\0';
  heard_of_leaving_ |= entry.header.phase() == kLeaving;
  split_by_run_ |= (entry.header.phase() == kRunning) != (phase_ == kRunning);
}

bool StatusExchange::Poll() {
  for (int rank = 0; rank < Count(ranks_); ++rank) {
    if (rank != transport_.rank()) Receive(rank);
  }
  return ranks_[transport_.rank()].requests.TestAll() &&
         std::ranges::all_of(ranks_, &RankStatus::here);
}

void StatusExchange::Abandon() {
  for (RankStatus& entry : ranks_) entry.requests.Abandon();
}

bool StatusExchange::broken() const {
  return std::ranges::any_of(ranks_,
                             [](const RankStatus& entry) { return entry.requests.broken(); });
}

std::vector<int> StatusExchange::Silent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(ranks_); ++rank) {
    if (!ranks_[rank].here && rank != transport_.rank()) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status StatusExchange::Result() const {
  for (const RankStatus& entry : ranks_) {
    if (!entry.here || entry.header.code == 0) continue;
    return {static_cast<absl::StatusCode>(entry.header.code),
            Count(ranks_) == 1 ? entry.text
                               : absl::StrCat("rank ", &entry - ranks_.data(), ": ", entry.text)};
  }
  for (const RankStatus& entry : ranks_) {
    if (!entry.here || entry.header.phase() == phase_) continue;
    return BadInput("the processes are out of step: rank ", transport_.rank(), " is ", phase_,
                    ", but rank ", &entry - ranks_.data(), " is ", entry.header.phase());
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
