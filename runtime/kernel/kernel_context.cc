#include "plait/runtime/kernel/kernel_context.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/thread_pool.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {
namespace {

using RangeBody = absl::FunctionRef<void(int64_t, int64_t, int)>;

// Runs a loop that idle threads may join. Each thread starts on a partition of its own, which the
// last kernel tends to have left in its cache, and then steals from the others. So threads seldom
// claim ranges from one cache line, which can take 200 ns to move between cores.
class SharedLoop final : public ThreadPool::Job {
 public:
  SharedLoop(const KernelContext& context, int64_t count, int64_t grain, RangeBody body)
      : context_(context), count_(count), grain_(grain), body_(body) {}

  void Run() {
    const int64_t ranges = CeilDiv(count_, grain_);
    const auto helpers = static_cast<int>(std::min<int64_t>(context_.team, ranges)) - 1;
    used_ = std::min(helpers + 1, kMostPartitions);
    for (int i = 0; i < used_; ++i) {
      partitions_[i].next.store(CeilDiv(ranges * i, used_), std::memory_order_relaxed);
      partitions_[i].end = CeilDiv(ranges * (i + 1), used_);
    }
    if (helpers == 0) return TakeRanges(0);
    helping_ = helpers;
    context_.pool->Post(*this, context_.run_status, helpers);
    TakeRanges(0);
    helping_ -= context_.pool->Withdraw(*this);
    context_.pool->WorkUntilZero(helping_, this);
  }

  void Work() noexcept override {
    TakeRanges(next_lane_++);
    context_.pool->CountDown(helping_);
  }

 private:
  static constexpr int kMostPartitions = 16;

  struct alignas(64) Partition {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  void TakeRanges(int lane) {
    for (int i = 0; i < used_; ++i) {
      Partition& partition = partitions_[(lane + i) % used_];
      for (int64_t range = partition.next++; range < partition.end; range = partition.next++) {
        if (context_.stopped()) return;
        body_(range * grain_, std::min((range + 1) * grain_, count_), lane);
      }
    }
  }

  const KernelContext& context_;
  const int64_t count_;
  const int64_t grain_;
  const RangeBody body_;
  int used_ = 0;
  std::atomic<int> next_lane_ = 1;
  std::atomic<int> helping_ = 0;
  std::array<Partition, kMostPartitions> partitions_;
};

}  // namespace

bool KernelContext::stopped() const { return run_status->Stopped(label); }

void KernelContext::Fail(const absl::Status& status) const { run_status->Fail(label, status); }

void KernelContext::Share(int64_t count, int64_t grain, RangeBody body) const {
  SharedLoop(*this, count, grain, body).Run();
}

}  // namespace plait::internal
