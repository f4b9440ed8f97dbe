#include "plait/runtime/exec/run_context.h"

#include <algorithm>
#include <mutex>
#include <span>
#include <utility>

#include "plait/comm/process/run_messages.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/base/thread_pool.h"

namespace plait::internal {

// A place in a list of actions.
class alignas(kAlignment) RunContext::Cursor final : public ThreadPool::Job {
 public:
  Cursor(RunContext& context, ThreadPool& pool) : context_(context), pool_(pool) {}

  void Rewind(std::span<const Executable::Action> list) { left_ = list; }
  bool finished() const { return left_.empty(); }
  bool has_own_thread() const { return &pool_ != &context_.pool_; }
  void Resume() { pool_.Post(*this, &context_.run_status_); }
  void Work() noexcept override;

  // While it is parked.
  int awaited_count = 0;
  Cursor* next_parked = nullptr;

 private:
  RunContext& context_;
  ThreadPool& pool_;
  std::span<const Executable::Action> left_;
};

// A counter that only rises. That of a GPU queue counts the records handed to its stream.
class alignas(kAlignment) RunContext::Event {
 public:
  void Reset() { count_.store(0, std::memory_order_relaxed); }

  void Raise(int count) {
    const std::scoped_lock lock(mutex_);
    count_.store(count, std::memory_order_release);
    for (Cursor** link = &parked_; *link != nullptr;) {
      Cursor* waiter = *link;
      if (waiter->awaited_count > count) {
        link = &waiter->next_parked;
      } else {
        *link = waiter->next_parked;
        waiter->Resume();
      }
    }
  }

  // Parks `waiter` until this reaches `count`. False if it has.
  bool Park(Cursor& waiter, int count) {
    if (count_.load(std::memory_order_acquire) >= count) return false;
    const std::scoped_lock lock(mutex_);
    if (count_.load(std::memory_order_relaxed) >= count) return false;
    waiter.awaited_count = count;
    waiter.next_parked = std::exchange(parked_, &waiter);
    return true;
  }

 private:
  std::atomic<int> count_ = 0;
  std::mutex mutex_;
  Cursor* parked_ = nullptr;
};

void RunContext::Cursor::Work() noexcept {
  for (; !left_.empty(); left_ = left_.subspan(1)) {
    const Executable::Action& action = left_.front();
    if (const int replayed = action.segment == kNone ? 0 : context_.Replay(left_); replayed > 0) {
      left_ = left_.subspan(replayed - 1);
      continue;
    }
    const bool waits = action.kind == Instruction::Kind::kWait;
    // After either of these returns, another thread may have resumed this cursor already.
    if (waits && context_.events_[action.peer].Park(*this, action.count)) return;
    if (action.requests > 0 && !context_.messages_->Await(action.requests_of, action.requests)) {
      return Resume();
    }
    if (action.routine) {
      context_.Perform(action, context_.run_status_);
    } else if (waits) {
      if (action.peer_on_gpu) context_.streams_->Wait(action.queue, action.peer, action.count);
    } else if (action.kind == Instruction::Kind::kRecord) {
      if (action.on_gpu) context_.streams_->Record(action.queue, action.count);
      context_.events_[action.queue].Raise(action.count);
    } else {
      context_.messages_->Post(action.requests_of, context_.slots_);
    }
  }
  context_.pool_.CountDown(context_.running_);
}

RunContext::RunContext(CompNodes comp_nodes, ThreadPool& pool)
    : comp_nodes_(std::move(comp_nodes)),
      gpus_(comp_nodes_.topology.Gpus()),
      pool_(pool),
      events_(comp_nodes_.topology.queues()) {
  const Topology& topology = comp_nodes_.topology;
  const bool thread_per_gpu = topology.has_transport && gpus_.size() > 1;
  for (int i = 0; i < topology.size(); ++i) {
    const bool own_thread = thread_per_gpu && topology.OnGpu(i) && topology.IsLocal(i);
    cursors_.push_back(std::make_unique<Cursor>(
        *this, own_thread ? pool_.Dedicated(topology.devices[i].gpu) : pool_));
  }
  if (comp_nodes_.group != nullptr) {
    messages_ = std::make_unique<RunMessages>(*comp_nodes_.group, run_status_);
    run_status_.SetWatch([this] { return messages_->Watch(); });
  }
}

RunContext::~RunContext() = default;

absl::Status RunContext::Load(const Executable& executable) {
  executable_ = &executable;
  slots_ = executable.slots();
  held_ = 0;
  for (int i = 0; i < comp_nodes_.topology.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const Memory arena, Hold(i, executable.plan().arena_bytes[i]));
    Bind(i, arena.get());
  }
  if (messages_ != nullptr) messages_->Load(executable);
  if (comp_nodes_.gpus == nullptr) return absl::OkStatus();
  if (streams_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(streams_, comp_nodes_.gpus->NewStreams());
  }
  return streams_->Load(executable);
}

absl::StatusOr<Memory> RunContext::Hold(int comp_node, int64_t bytes) {
  Block& block = held_ < blocks_.size() ? blocks_[held_] : blocks_.emplace_back();
  ++held_;
  if (bytes > 0 && (block.comp_node != comp_node || block.bytes < bytes)) {
    block = {};  // Frees the old memory first.
    ABSL_ASSIGN_OR_RETURN(Memory memory, comp_nodes_.Allocate(comp_node, bytes));
    block = {std::move(memory), comp_node, bytes};
  }
  return block.memory;
}

int64_t RunContext::bytes() const {
  int64_t total = 0;
  for (const Block& block : blocks_) total += block.bytes;
  return total;
}

absl::Status RunContext::Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
                                const RunOptions& options) {
  if (gpus.empty() && streams.empty()) return absl::OkStatus();
  for (const GpuStream& stream : streams) {
    if (std::ranges::count(gpus_, Device{stream.gpu}) == 0) {
      return BadInput("a stream is of cuda:", stream.gpu, ", which the session does not use");
    }
  }
  run_status_.Reset(options, RunStatus::Clock::now());
  streams_->Follow(gpus, streams, run_status_);
  return run_status_.status();
}

absl::Status RunContext::Run(const RunOptions& options, RunStatus::Clock::time_point start,
                             const absl::Status& readiness, std::span<const GpuStream> callers) {
  options_ = &options;
  run_status_.Reset(options, start);
  if (messages_ != nullptr) ABSL_RETURN_IF_ERROR(messages_->Begin());
  if (!readiness.ok() && messages_ == nullptr) return readiness;
  if (!readiness.ok()) run_status_.Fail("cannot start a run", readiness);
  if (streams_ == nullptr) {
    MoveCursors();
  } else {
    streams_->Run({slots_, callers, options.observers.empty()}, run_status_,
                  [&] { MoveCursors(); });
  }
  if (messages_ == nullptr) return run_status_.status();
  absl::Status verdict = messages_->End();
  // Another process may have stopped before a message, which would then meet one of the next run's.
  if (!verdict.ok() && streams_ != nullptr) streams_->Disconnect();
  return verdict;
}

absl::Status RunContext::Finish(const RunOptions& options) {
  run_status_.Reset(options, RunStatus::Clock::now());
  streams_->Finish(run_status_);
  return run_status_.status();
}

void RunContext::MoveCursors() {
  for (Event& event : events_) event.Reset();
  int busy = 0;
  for (int i = 0; i < Count(cursors_); ++i) {
    cursors_[i]->Rewind(executable_->lists()[i]);
    busy += cursors_[i]->finished() ? 0 : 1;
  }
  running_ = busy;
  // The caller takes one cursor itself, so a plan with one list involves no other thread.
  Cursor* own = nullptr;
  for (const std::unique_ptr<Cursor>& cursor : cursors_) {
    if (cursor->finished()) continue;
    if (own == nullptr && !cursor->has_own_thread()) {
      own = cursor.get();
    } else {
      cursor->Resume();
    }
  }
  if (own != nullptr) own->Work();
  pool_.WorkUntilZero(running_, &run_status_);
}

// Returns how many actions at the front a graph has stood in for. A segment's events are all its
// own, so no cursor parks on them.
int RunContext::Replay(std::span<const Executable::Action> actions) {
  const int segment = actions[0].segment;
  actions = actions.first(executable_->segments()[segment].length);
  const bool replayed = streams_->Replay(segment, [&](RunStatus& capture) {
    for (const Executable::Action& action : actions) {
      if (action.routine) {
        Perform(action, capture);
      } else if (action.kind == Instruction::Kind::kWait) {
        streams_->Wait(action.queue, action.peer, action.count);
      } else {
        streams_->Record(action.queue, action.count);
      }
    }
  });
  return replayed ? Count(actions) : 0;
}

void RunContext::Perform(const Executable::Action& action, RunStatus& run_status) noexcept {
  const LiveStep live{executable_->plan(), *action.instruction, slots_, comp_nodes_.gpus.get()};
  Step step = action.step;
  step.live = &live;
  if (run_status.Stopped(step.node)) return;
  // Observers are told of a GPU's steps as they happen, not as they are queued.
  const auto catch_up = [&] {
    if (action.on_gpu && !options_->observers.empty()) streams_->Drain(action.queue, step.node);
  };
  try {
    catch_up();
    for (Observer* observer : options_->observers) observer->Before(step);
    action.routine({.slots = slots_.data(),
                    .inputs = action.inputs,
                    .outputs = action.outputs,
                    .scratch_address = action.scratch,
                    .scratch_bytes = action.scratch_bytes,
                    .team = executable_->plan().team,
                    .pool = &pool_,
                    .run_status = &run_status,
                    .label = step.node,
                    .streams = streams_.get(),
                    .queue = action.queue});
    catch_up();
    for (Observer* observer : options_->observers) observer->After(step);
  } catch (const std::bad_alloc&) {
    run_status.Fail(step.node, PastLimit("out of memory"));
  } catch (const std::exception& error) {
    run_status.Fail(step.node, absl::AbortedError(error.what()));
  } catch (...) {
    run_status.Fail(step.node, absl::AbortedError("an observer threw an exception"));
  }
}

}  // namespace plait::internal
