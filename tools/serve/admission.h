// Gives requests their memory and their deadlines.
#pragma once

#include <cstdlib>
#include <list>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/serve/exchange.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

class Ticket;

// Bodies, inputs and the text of answers come from the budget that the batchers use for runs.
class Admission {
 public:
  Admission(const Options& options, const MemoryBudget& budget);

  const MemoryBudget& budget() const { return budget_; }
  // Returns how many requests are arriving, waiting or running.
  int unanswered() const;

  // If a request has been refused memory since the last call, this ends one that is in its way.
  void Relieve();

 private:
  friend class Ticket;

  // Ends the largest of the chosen requests, if together they hold at least `least`.
  template <class Chosen>
  void EndLargest(const Chosen& chosen, const Refusal& why, int64_t least);
  int64_t PassingBytes() const;
  bool UploadsAreStuck() const;

  const Seconds timeout_;
  const MemoryBudget budget_;
  // Bodies count against this too. It is half as large, so that a queue leaves room for runs.
  const MemoryBudget bodies_;
  const int64_t max_body_;
  std::list<Ticket*> tickets_;  // The newest is first.
  std::vector<MemoryBudget::Reservation> kept_;
  int64_t budget_refusals_ = 0;
  int64_t body_refusals_ = 0;
  int deadlocked_ticks_ = 0;
  int stuck_ticks_ = 0;
};

// A ticket is one request's share. Its waits throw a `Refusal` if the deadline passes.
class Ticket {
 public:
  Ticket(Admission& admission, Exchange& exchange);
  ~Ticket();
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;

  const MemoryBudget& budget() const { return admission_.budget(); }

  Clock::time_point arrival() const { return arrival_; }
  // The time that a client takes to send does not count against the deadline.
  Seconds TimeLeft() const;
  // A batcher knows only the time that was left, so this words its timeouts anew.
  Refusal RefusalFor(const absl::Status& status) const;

  // Waits before another try for something that the request needs.
  Task<> WaitBriefly();

  // Memory is taken as the bytes arrive. The result is valid until `DropBody`.
  Task<std::string_view> ReadBody();
  void DropBody();

  // Waits until the budget has raised a reservation to `bytes`.
  Task<> Grow(MemoryBudget::Reservation& reservation, int64_t bytes);
  // These take more memory, until the ticket ends or holds an answer.
  Task<> Reserve(int64_t bytes);
  bool TryReserve(int64_t bytes);

  // Has the server hold this memory until it ends.
  void KeepForGood(MemoryBudget::Reservation memory) {
    admission_.kept_.push_back(std::move(memory));
  }

  // Gives back all that was reserved. The request now holds outputs, which the batcher reserved.
  void HoldAnswer(int64_t bytes);

 private:
  friend class Admission;

  int64_t held() const { return memory_.bytes() + answer_bytes_.value_or(0); }
  bool TryGrowBody(int64_t capacity, int64_t whole);

  Admission& admission_;
  Exchange& exchange_;
  const std::list<Ticket*>::iterator place_;
  const Clock::time_point arrival_ = Clock::now();
  std::chrono::time_point<Clock, Seconds> deadline_;
  MemoryBudget::Reservation memory_;
  MemoryBudget::Reservation body_share_;
  std::optional<int64_t> answer_bytes_;
  // `realloc` moves a large block without copying it, and so without holding it twice.
  std::unique_ptr<char, void (*)(void*)> body_{nullptr, std::free};
  int64_t capacity_ = 0;
  bool body_lacks_room_ = false;
};

}  // namespace plait::serve
