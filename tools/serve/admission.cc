#include "plait/tools/serve/admission.h"

#include <algorithm>
#include <new>
#include <utility>

namespace plait::serve {

Admission::Admission(const Options& options, const MemoryBudget& budget)
    : timeout_(options.timeout),
      budget_(budget),
      bodies_(budget.limit() / 2),
      max_body_(options.max_body) {}

int Admission::unanswered() const {
  return static_cast<int>(std::ranges::count_if(
      tickets_, [](const Ticket* ticket) { return !ticket->answer_bytes_.has_value(); }));
}

template <class Chosen>
void Admission::EndLargest(const Chosen& chosen, const Refusal& why, int64_t least) {
  Ticket* largest = nullptr;
  int64_t total = 0;
  for (Ticket* ticket : tickets_) {
    if (!chosen(*ticket) || ticket->exchange_.stop().stop_requested()) continue;
    total += ticket->held();
    if (largest == nullptr || ticket->held() > largest->held()) largest = ticket;
  }
  if (largest != nullptr && total >= least) largest->exchange_.Interrupt(why);
}

// Runs, answers and uploads all end by themselves. If they hold next to nothing, then it is the
// waiting requests' own inputs that leave no room for them to go on.
int64_t Admission::PassingBytes() const {
  int64_t passing = budget_.used();
  for (const MemoryBudget::Reservation& kept : kept_) passing -= kept.bytes();
  for (const Ticket* ticket : tickets_) {
    if (!ticket->exchange_.awaits_client()) passing -= ticket->memory_.bytes();
  }
  return passing;
}

// Bodies that did not announce their lengths can all be halfway when the room runs out.
bool Admission::UploadsAreStuck() const {
  int64_t moving = 0;
  for (const Ticket* ticket : tickets_) {
    if (!ticket->body_lacks_room_) moving += ticket->body_share_.bytes();
  }
  return moving <= bodies_.limit() / 16;
}

void Admission::Relieve() {
  constexpr int kPatientTicks = 20;
  const int64_t much = bodies_.limit() / 32;
  const auto rose = [](int64_t& seen, int64_t now) { return std::exchange(seen, now) != now; };
  const bool full = rose(budget_refusals_, budget_.refusals());
  const bool bodies_full = rose(body_refusals_, bodies_.refusals());
  if (full || bodies_full) {
    EndLargest([](const Ticket& ticket) { return ticket.exchange_.stalled(); },
               Refusal(408, "the client stalled, and other requests need its memory"), much);
  }
  stuck_ticks_ = bodies_full && UploadsAreStuck() ? stuck_ticks_ + 1 : 0;
  if (stuck_ticks_ >= kPatientTicks) {
    stuck_ticks_ = 0;
    EndLargest([](const Ticket& ticket) { return ticket.body_lacks_room_; },
               Refusal(503, "other uploads leave no memory for this one; give a Content-Length"),
               much);
  }
  const int64_t passing = PassingBytes();
  deadlocked_ticks_ = full && passing <= budget_.limit() / 16 ? deadlocked_ticks_ + 1 : 0;
  if (deadlocked_ticks_ < kPatientTicks) return;
  EndLargest([](const Ticket& ticket) { return !ticket.exchange_.awaits_client(); },
             Refusal(503, "the inputs that are waiting leave no memory to run (--max-memory)"),
             passing == 0 ? 0 : much);
}

Ticket::Ticket(Admission& admission, Exchange& exchange)
    : admission_(admission),
      exchange_(exchange),
      place_(admission.tickets_.insert(admission.tickets_.begin(), this)),
      deadline_(arrival_ + admission.timeout_) {}

Ticket::~Ticket() { admission_.tickets_.erase(place_); }

Seconds Ticket::TimeLeft() const {
  const Seconds left = deadline_ - Clock::now();
  if (left > Seconds()) return left;
  throw RefusalFor(absl::DeadlineExceededError(""));
}

Refusal Ticket::RefusalFor(const absl::Status& status) const {
  if (!absl::IsDeadlineExceeded(status)) return Refusal(status);
  return Refusal(504, "the request passed its timeout of ", admission_.timeout_.count(),
                 " s (--timeout)");
}

Task<> Ticket::WaitBriefly() {
  constexpr Seconds kRetry(0.01);
  co_await exchange_.Pause(std::chrono::ceil<Clock::duration>(std::min(TimeLeft(), kRetry)));
  exchange_.ThrowIfInterrupted();
}

// This is the banker's rule: a body grows only while the whole of it would fit. Uploads then cannot
// all get stuck halfway, although none holds more than it has nearly filled.
bool Ticket::TryGrowBody(int64_t capacity, int64_t whole) {
  const bool granted =
      admission_.bodies_.TryGrow(body_share_, whole) && TryReserve(capacity - capacity_);
  body_share_.Shrink(granted ? capacity : capacity_);
  body_lacks_room_ = !granted;
  if (!granted) return false;
  void* grown = std::realloc(body_.get(), capacity);
  if (grown == nullptr) throw std::bad_alloc();
  std::ignore = body_.release();
  body_.reset(static_cast<char*>(grown));
  capacity_ = capacity;
  return true;
}

Task<std::string_view> Ticket::ReadBody() {
  constexpr int64_t kLeastGrowth = 4096;
  // A chunked body needs one byte more, in which to find that it has ended.
  const int64_t limit = std::min(admission_.max_body_, admission_.bodies_.largest() - 1);
  const auto check = [&](uint64_t size) {
    if (std::cmp_less_equal(size, limit)) return static_cast<int64_t>(size);
    throw Refusal(413, "the body is past the limit of ", limit, " bytes (",
                  limit == admission_.max_body_ ? "--max-body" : "--max-memory", ")");
  };
  const std::optional<uint64_t> length = exchange_.request().length;
  const int64_t most = length ? check(*length) : limit + 1;
  while (budget().MustYield(arrival_, length ? most : 0)) co_await WaitBriefly();
  int64_t size = 0;
  while (exchange_.has_more_body()) {
    if (size == capacity_) {
      const int64_t capacity = std::min(size + std::max(size / 4, kLeastGrowth), most);
      for (std::shared_ptr<const void> waiting; !TryGrowBody(capacity, length ? most : capacity);) {
        if (!waiting) waiting = budget().NoteWaiting(arrival_);
        co_await WaitBriefly();
      }
    }
    const Clock::time_point start = Clock::now();
    const std::span<char> room(body_.get() + size, capacity_ - size);
    const size_t count = co_await exchange_.Read(room);
    size = check(size + count);
    deadline_ += Clock::now() - start;
  }
  co_return std::string_view(body_.get(), size);
}

void Ticket::DropBody() {
  body_.reset();
  memory_.Shrink(memory_.bytes() - std::exchange(capacity_, 0));
}

bool Ticket::TryReserve(int64_t bytes) {
  return admission_.budget_.TryGrow(memory_, memory_.bytes() + bytes);
}

Task<> Ticket::Grow(MemoryBudget::Reservation& reservation, int64_t bytes) {
  std::shared_ptr<const void> waiting;
  while (budget().MustYield(arrival_, bytes) || !budget().TryGrow(reservation, bytes)) {
    if (!waiting) waiting = budget().NoteWaiting(arrival_);
    co_await WaitBriefly();
  }
}

Task<> Ticket::Reserve(int64_t bytes) {
  if (const int64_t most = admission_.budget_.largest(); bytes > most - memory_.bytes()) {
    throw BadRequest("the request needs ", FormatBytes(memory_.bytes() + bytes), ", past the ",
                     FormatBytes(most), " that one may have (--max-memory)");
  }
  co_await Grow(memory_, memory_.bytes() + bytes);
}

void Ticket::HoldAnswer(int64_t bytes) {
  memory_ = {};
  body_share_ = {};
  answer_bytes_ = bytes;
}

}  // namespace plait::serve
