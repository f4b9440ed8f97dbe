#include "plait/comm/process/status_exchange.h"

#include <algorithm>
#include <array>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr int kHeaderTag = 0;
constexpr int kTextTag = 1;

std::string_view Doing(int32_t topic) {
  constexpr std::array<std::string_view, 9> kWords = {
      "joining",        "compiling a graph", "loading params",    "binding its own pieces",
      "binding inputs", "running",           "fetching a tensor", "agreeing on a status",
      "leaving"};
  return topic >= 0 && topic < Count(kWords) ? kWords[topic] : "of another version";
}

template <class T>
std::byte* BytesAt(T* object) {
  return reinterpret_cast<std::byte*>(object);
}

}  // namespace

Round::Round(Wire& wire) : wire_(wire), notes_(wire.size(), {Letters(wire)}) {}

void Round::Open(Topic topic) {
  topic_ = topic;
  heard_of_failure_ = heard_of_deadline_ = heard_of_leaving_ = split_by_run_ = false;
  for (int rank = 0; Note& note : notes_) {
    note.letters.Clear();
    note.here = false;
    if (rank != wire_.rank()) {
      note.letters.Receive(rank, kHeaderTag, BytesAt(&note.header), sizeof(Header));
    }
    ++rank;
  }
}

void Round::Announce(const absl::Status& status, std::string_view text) {
  Note& own = notes_[wire_.rank()];
  if (own.here) return;
  own.here = true;
  own.text = status.ok() ? text : status.message();
  own.header = {std::ssize(own.text), status.raw_code(), static_cast<int32_t>(topic_)};
  for (int rank = 0; rank < Count(notes_); ++rank) {
    if (rank == wire_.rank()) continue;
    own.letters.Send(rank, kHeaderTag, BytesAt(&own.header), sizeof(Header));
    own.letters.Send(rank, kTextTag, BytesAt(own.text.data()), own.header.length);
  }
}

void Round::Hear(int rank) {
  Note& note = notes_[rank];
  if (note.here || !note.letters.TestAll()) return;
  if (note.letters.posted() == 1) {
    note.text.resize(note.header.length);
    note.letters.Receive(rank, kTextTag, BytesAt(note.text.data()), note.header.length);
    if (!note.letters.TestAll()) return;
  }
  note.here = true;
  const auto code = static_cast<absl::StatusCode>(note.header.code);
  heard_of_failure_ |= code != absl::StatusCode::kOk;
  heard_of_deadline_ |=
      code == absl::StatusCode::kDeadlineExceeded || code == absl::StatusCode::kCancelled;
  heard_of_leaving_ |= note.header.topic == static_cast<int32_t>(Topic::kLeaving);
  split_by_run_ |=
      (note.header.topic == static_cast<int32_t>(Topic::kRunning)) != (topic_ == Topic::kRunning);
}

bool Round::Poll() {
  for (int rank = 0; rank < Count(notes_); ++rank) {
    if (rank != wire_.rank()) Hear(rank);
  }
  return notes_[wire_.rank()].letters.TestAll() && std::ranges::all_of(notes_, &Note::here);
}

void Round::Abandon() {
  for (Note& note : notes_) note.letters.Abandon();
}

bool Round::broken() const {
  return std::ranges::any_of(notes_, [](const Note& note) { return note.letters.broken(); });
}

std::vector<int> Round::Silent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(notes_); ++rank) {
    if (!notes_[rank].here && rank != wire_.rank()) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status Round::Verdict() const {
  for (const Note& note : notes_) {
    if (!note.here || note.header.code == 0) continue;
    return {static_cast<absl::StatusCode>(note.header.code),
            Count(notes_) == 1 ? note.text
                               : absl::StrCat("rank ", &note - notes_.data(), ": ", note.text)};
  }
  for (const Note& note : notes_) {
    if (!note.here || note.header.topic == static_cast<int32_t>(topic_)) continue;
    return BadInput("the processes are out of step: rank ", wire_.rank(), " is ",
                    Doing(static_cast<int32_t>(topic_)), ", but rank ", &note - notes_.data(),
                    " is ", Doing(note.header.topic));
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
