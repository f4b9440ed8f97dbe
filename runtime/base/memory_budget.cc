#include "plait/runtime/base/memory_budget.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <set>
#include <utility>

namespace plait {

struct MemoryBudget::Account {
  int64_t headroom() const { return limit / 16; }

  const int64_t limit;
  std::atomic<int64_t> used = 0;
  std::atomic<int64_t> refusals = 0;
  std::mutex mutex;
  std::multiset<Time> waiting;
};

MemoryBudget::Reservation::Reservation(Reservation&& other) noexcept
    : account_(std::move(other.account_)), bytes_(std::exchange(other.bytes_, 0)) {}

MemoryBudget::Reservation& MemoryBudget::Reservation::operator=(Reservation&& other) noexcept {
  Reservation taken(std::move(other));
  std::swap(account_, taken.account_);
  std::swap(bytes_, taken.bytes_);
  return *this;
}

void MemoryBudget::Reservation::Shrink(int64_t bytes) {
  const int64_t kept = std::clamp<int64_t>(bytes, 0, bytes_);
  if (kept < bytes_) account_->used -= std::exchange(bytes_, kept) - kept;
}

MemoryBudget::MemoryBudget(int64_t bytes)
    : account_(std::make_shared<Account>(std::max<int64_t>(bytes, 0))) {}

std::optional<MemoryBudget::Reservation> MemoryBudget::TryReserve(int64_t bytes) const {
  Reservation reservation;
  if (!TryGrow(reservation, bytes)) return std::nullopt;
  return reservation;
}

bool MemoryBudget::TryGrow(Reservation& reservation, int64_t bytes) const {
  if (bytes <= reservation.bytes_) return true;
  const int64_t more = bytes - reservation.bytes_;
  const int64_t room = account_->limit - std::min(bytes, account_->headroom());
  for (int64_t used = account_->used; more <= room - used;) {
    if (!account_->used.compare_exchange_weak(used, used + more)) continue;
    reservation.account_ = account_;
    reservation.bytes_ = bytes;
    return true;
  }
  ++account_->refusals;
  return false;
}

std::shared_ptr<const void> MemoryBudget::NoteWaiting(Time arrival) const {
  const auto forget = [account = account_, arrival](const void* /*none*/) {
    const std::scoped_lock lock(account->mutex);
    account->waiting.erase(account->waiting.find(arrival));
  };
  {
    const std::scoped_lock lock(account_->mutex);
    account_->waiting.insert(arrival);
  }
  return {account_.get(), forget};
}

bool MemoryBudget::MustYield(Time arrival, int64_t bytes) const {
  using std::chrono::seconds;
  constexpr uint64_t kLongestHold = 16;
  if (bytes <= account_->headroom() / 2) return false;
  const std::scoped_lock lock(account_->mutex);
  if (account_->waiting.empty()) return false;
  const Time oldest = *account_->waiting.begin();
  const seconds waited = std::chrono::floor<seconds>(Time::clock::now() - oldest);
  if (waited < seconds(1)) return false;
  const seconds period(std::min(std::bit_floor<uint64_t>(waited.count()), kLongestHold));
  return arrival > oldest + waited / period * period;
}

int64_t MemoryBudget::limit() const { return account_->limit; }
int64_t MemoryBudget::used() const { return account_->used; }
int64_t MemoryBudget::largest() const { return account_->limit - account_->headroom(); }
int64_t MemoryBudget::refusals() const { return account_->refusals; }

}  // namespace plait
