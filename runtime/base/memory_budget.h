// Defines a count of bytes that several users of memory share.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

namespace plait {

// A budget allocates nothing: its users reserve bytes before they allocate them. Its copies share
// one count, and any thread may use them. It has no queue, so one who is refused asks again a few
// milliseconds later.
class MemoryBudget {
  struct Account;

 public:
  using Time = std::chrono::steady_clock::time_point;

  // A reservation gives its bytes back when it is destroyed. It may outlive every budget.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept;
    Reservation& operator=(Reservation&& other) noexcept;
    ~Reservation() { Shrink(0); }

    int64_t bytes() const { return bytes_; }
    // Gives back all but `bytes`.
    void Shrink(int64_t bytes);

   private:
    friend class MemoryBudget;

    std::shared_ptr<Account> account_;
    int64_t bytes_ = 0;
  };

  explicit MemoryBudget(int64_t bytes);

  // A reservation must leave as many bytes free as it holds, or else a sixteenth of the limit.
  // Large ones therefore never keep small ones out.
  std::optional<Reservation> TryReserve(int64_t bytes) const;
  // Raises a reservation, which is empty or of this budget, to `bytes`, by the same rule.
  bool TryGrow(Reservation& reservation, int64_t bytes) const;

  // Records that a request which arrived then is waiting for memory, while the result lives.
  [[nodiscard]] std::shared_ptr<const void> NoteWaiting(Time arrival) const;
  // Returns whether a request that is not small should let memory drain for one that has waited
  // for over a second. Those that are held back go on 2, 4, 8 and 16 s after that one's arrival,
  // and then every 16 s, since it may be waiting for them or for something that does not end.
  bool MustYield(Time arrival, int64_t bytes) const;

  int64_t limit() const;
  int64_t used() const;
  // Returns the size of the largest reservation that can ever be granted.
  int64_t largest() const;
  // Returns how many reservations have been refused. While it rises, someone waits for memory.
  int64_t refusals() const;

 private:
  std::shared_ptr<Account> account_;
};

}  // namespace plait
