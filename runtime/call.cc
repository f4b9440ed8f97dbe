#include "plait/runtime/call.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "plait/runtime/outcome.h"
#include "plait/runtime/shape.h"
#include "plait/runtime/thread_pool.h"

namespace plait::internal {
namespace {

using RangeBody = absl::FunctionRef<void(int64_t, int64_t, int)>;

// A loop that idle threads may join. Each claims a share of the ranges that are left, so that
// it streams through neighbouring memory at first and all finish together at last. Odd lanes work
// from the far end, so that a thread tends to get the part that the last kernel left in its cache.
class SharedLoop final : public ThreadPool::Job {
 public:
  SharedLoop(const Call& call, int64_t count, int64_t grain, RangeBody body)
      : call_(call), count_(count), grain_(grain), ranges_(CeilDiv(count, grain)), body_(body) {}

  void Run() {
    const auto helpers = static_cast<int>(std::min<int64_t>(call_.team, ranges_)) - 1;
    if (helpers == 0) return TakeRanges(0);
    helping_ = helpers;
    call_.pool->Post(*this, call_.outcome, helpers);
    TakeRanges(0);
    helping_ -= call_.pool->Withdraw(*this);
    call_.pool->WorkUntilZero(helping_, this);
  }

  void Work() noexcept override {
    TakeRanges(next_lane_++);
    call_.pool->CountDown(helping_);
  }

 private:
  void TakeRanges(int lane) {
    while (true) {
      int64_t share = std::max<int64_t>((ranges_ - taken_) / (int64_t{2} * call_.team), 1);
      share = std::min(share, ranges_ - taken_.fetch_add(share));
      if (share <= 0) return;
      const int64_t passed = taken_from_end_[lane % 2].fetch_add(share);
      const int64_t first = lane % 2 == 0 ? passed : ranges_ - passed - share;
      for (int64_t range = first; range < first + share; ++range) {
        if (call_.stopped()) return;
        body_(range * grain_, std::min((range + 1) * grain_, count_), lane);
      }
    }
  }

  const Call& call_;
  const int64_t count_;
  const int64_t grain_;
  const int64_t ranges_;
  const RangeBody body_;
  std::atomic<int64_t> taken_ = 0;
  std::array<std::atomic<int64_t>, 2> taken_from_end_{};
  std::atomic<int> next_lane_ = 1;
  std::atomic<int> helping_ = 0;
};

}  // namespace

bool Call::stopped() const { return outcome->Stopped(label); }

void Call::Fail(const absl::Status& status) const { outcome->Fail(label, status); }

void Call::Share(int64_t count, int64_t grain, RangeBody body) const {
  SharedLoop(*this, count, grain, body).Run();
}

}  // namespace plait::internal
