#include "plait/runtime/run_context.h"

#include <mutex>
#include <span>
#include <utility>

#include "plait/runtime/status.h"
#include "plait/runtime/thread_pool.h"

namespace plait::internal {

// A comp node's place in its queue, and its event: a counter that only rises.
class alignas(kAlignment) RunContext::Cursor final : public ThreadPool::Job {
 public:
  explicit Cursor(RunContext& context) : context_(context) {}

  void Rewind(std::span<const Executable::Action> queue) {
    left_ = queue;
    event_.store(0, std::memory_order_relaxed);
  }

  bool finished() const { return left_.empty(); }

  void Resume() { context_.pool_.Post(*this, &context_.outcome_); }

  void Work() noexcept override {
    while (!left_.empty()) {
      const Executable::Action& action = left_.front();
      left_ = left_.subspan(1);
      if (action.kind == Instruction::Kind::kRecord) {
        Record(action.count);
      } else if (action.kind != Instruction::Kind::kWait) {
        context_.Perform(action);
      } else if (context_.cursors_[action.peer]->Park(*this, action.count)) {
        return;  // Another thread may have resumed this cursor already.
      }
    }
    context_.pool_.CountDown(context_.running_);
  }

 private:
  void Record(int count) {
    const std::scoped_lock lock(mutex_);
    event_.store(count, std::memory_order_release);
    for (Cursor** link = &parked_; *link != nullptr;) {
      Cursor* waiter = *link;
      if (waiter->awaited_count_ > count) {
        link = &waiter->next_parked_;
      } else {
        *link = waiter->next_parked_;
        waiter->Resume();
      }
    }
  }

  // Parks `waiter` until this cursor's event reaches `count`. False if it has.
  bool Park(Cursor& waiter, int count) {
    if (event_.load(std::memory_order_acquire) >= count) return false;
    const std::scoped_lock lock(mutex_);
    if (event_.load(std::memory_order_relaxed) >= count) return false;
    waiter.awaited_count_ = count;
    waiter.next_parked_ = std::exchange(parked_, &waiter);
    return true;
  }

  RunContext& context_;
  std::span<const Executable::Action> left_;
  int awaited_count_ = 0;
  Cursor* next_parked_ = nullptr;

  std::atomic<int> event_ = 0;
  std::mutex mutex_;
  Cursor* parked_ = nullptr;
};

RunContext::RunContext(CompNodes comp_nodes, ThreadPool& pool)
    : comp_nodes_(std::move(comp_nodes)), pool_(pool), arenas_(comp_nodes_.size()) {
  for (size_t i = 0; i < comp_nodes_.size(); ++i) {
    cursors_.push_back(std::make_unique<Cursor>(*this));
  }
}

RunContext::~RunContext() = default;

absl::Status RunContext::Load(const Executable& executable) {
  const Plan& plan = executable.plan();
  executable_ = &executable;
  slots_.assign(plan.slots, nullptr);
  for (int i = 0; i < plan.comp_nodes; ++i) {
    Arena& arena = arenas_[i];
    if (arena.bytes < plan.arena_bytes[i]) {
      arena = {};  // Frees the old memory first.
      ABSL_ASSIGN_OR_RETURN(arena.memory, comp_nodes_[i]->Allocate(plan.arena_bytes[i]));
      arena.bytes = plan.arena_bytes[i];
    }
    Bind(i, arena.memory.get());
  }
  for (const Plan::Constant& constant : plan.constants) Bind(constant.slot, constant.value.data());
  return absl::OkStatus();
}

absl::Status RunContext::Run(const RunOptions& options) {
  options_ = &options;
  outcome_.Reset(options.timeout);
  int busy = 0;
  for (int i = 0; i < Count(cursors_); ++i) {
    cursors_[i]->Rewind(executable_->queue(i));
    busy += cursors_[i]->finished() ? 0 : 1;
  }
  running_ = busy;
  // The caller takes one cursor itself, so a plan for one comp node involves no other thread.
  Cursor* own = nullptr;
  for (const std::unique_ptr<Cursor>& cursor : cursors_) {
    if (cursor->finished()) continue;
    if (own == nullptr) {
      own = cursor.get();
    } else {
      cursor->Resume();
    }
  }
  if (own != nullptr) own->Work();
  pool_.WorkUntilZero(running_, &outcome_);
  return outcome_.status();
}

void RunContext::Perform(const Executable::Action& action) noexcept {
  const Step& step = action.step;
  if (outcome_.Stopped(step.node)) return;
  try {
    for (Observer* observer : options_->observers) observer->Before(step);
    action.routine({.slots = slots_.data(),
                    .inputs = action.inputs,
                    .outputs = action.outputs,
                    .scratch_address = action.scratch,
                    .scratch_bytes = action.scratch_bytes,
                    .team = executable_->plan().team,
                    .pool = &pool_,
                    .outcome = &outcome_,
                    .label = step.node});
    for (Observer* observer : options_->observers) observer->After(step);
  } catch (const std::exception& error) {
    outcome_.Fail(step.node, absl::AbortedError(error.what()));
  } catch (...) {
    outcome_.Fail(step.node, absl::AbortedError("an observer threw an exception"));
  }
}

}  // namespace plait::internal
