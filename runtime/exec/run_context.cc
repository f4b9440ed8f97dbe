#include "plait/runtime/exec/run_context.h"

#include <algorithm>
#include <mutex>
#include <span>
#include <utility>

#include "plait/runtime/base/status.h"
#include "plait/runtime/base/thread_pool.h"

namespace plait::internal {

// A cursor is a position in a list of actions.
class alignas(kAlignment) RunContext::Cursor final : public ThreadPool::Job {
 public:
  explicit Cursor(RunContext& context) : context_(context) {}

  void Rewind(std::span<const Executable::Action> list) { left_ = list; }
  bool finished() const { return left_.empty(); }
  bool has_own_thread() const {
    return gpu_thread != nullptr && context_.frame_->executable->uses_streams();
  }
  void Resume() {
    (has_own_thread() ? *gpu_thread : context_.pool_).Post(*this, &context_.run_status_);
  }
  // Returns whether the cursor reached its end. If it did not, it has parked or posted itself.
  bool Advance() noexcept;
  void Work() noexcept override {
    if (Advance()) context_.pool_.CountDown(context_.running_);
  }

  ThreadPool* gpu_thread = nullptr;
  // These are set while the cursor is parked.
  int awaited_count = 0;
  Cursor* next_parked = nullptr;

 private:
  RunContext& context_;
  std::span<const Executable::Action> left_;
};

// An event is a counter that only rises. For a GPU queue it counts the records given to its stream.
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

  // Parks `waiter` until the event reaches `count`. Returns false if it has done so already.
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

bool RunContext::Cursor::Advance() noexcept {
  for (; !left_.empty(); left_ = left_.subspan(1)) {
    const Executable::Action& action = left_.front();
    if (const int replayed = action.segment == kNone ? 0 : context_.Replay(left_); replayed > 0) {
      left_ = left_.subspan(replayed - 1);
      continue;
    }
    const bool waits = action.kind == Instruction::Kind::kWait;
    // After either of these returns, another thread may have resumed this cursor already.
    if (waits && context_.events_[action.peer].Park(*this, action.count)) return false;
    if (action.messages > 0 && !context_.messenger_->Await(action.messages_of, action.messages)) {
      Resume();
      return false;
    }
    if (action.fn) {
      context_.Perform(action, context_.run_status_);
    } else if (waits) {
      if (action.peer_on_gpu) context_.streams_->Wait(action.queue, action.peer, action.count);
    } else if (action.kind == Instruction::Kind::kRecord) {
      if (action.on_gpu) context_.streams_->Record(action.queue, action.count);
      context_.events_[action.queue].Raise(action.count);
    } else {
      context_.messenger_->Post(action.messages_of, context_.frame_->slots);
    }
  }
  return true;
}

// A plan of host copies has up to one more comp node for each process.
RunContext::RunContext(CompNodes comp_nodes, ThreadPool& pool, std::unique_ptr<Messenger> messenger)
    : comp_nodes_(std::move(comp_nodes)),
      gpus_(comp_nodes_.topology.Gpus()),
      pool_(pool),
      events_(comp_nodes_.topology.queues() + 2 * comp_nodes_.topology.processes),
      messenger_(std::move(messenger)) {
  for (int list = 0; list < Count(events_) / 2; ++list) {
    cursors_.push_back(std::make_unique<Cursor>(*this));
  }
  if (messenger_ != nullptr) run_status_.SetProgress([this] { messenger_->Progress(); });
}

RunContext::~RunContext() = default;

absl::StatusOr<Memory> RunContext::Lend(Device device, int64_t bytes) {
  if (bytes == 0) return Memory();
  // A block keeps its device, since freeing a GPU's memory waits for all the work on that GPU.
  const auto next = static_cast<std::ptrdiff_t>(lent_++);
  auto spare = std::ranges::find(blocks_.begin() + next, blocks_.end(), device, &Block::device);
  if (spare == blocks_.end()) spare = blocks_.emplace(spare);
  std::rotate(blocks_.begin() + next, spare, spare + 1);
  Block& block = blocks_[next];
  if (block.bytes < bytes) {
    block = {};  // This frees the old memory first.
    ABSL_ASSIGN_OR_RETURN(Memory memory, comp_nodes_.Allocate(device, bytes));
    block = {std::move(memory), device, bytes};
  }
  return block.memory;
}

void RunContext::ReleaseMemory() {
  blocks_.clear();
  Recycle();
}

int64_t RunContext::bytes() const {
  int64_t total = 0;
  for (const Block& block : blocks_) total += block.bytes;
  return total;
}

absl::StatusOr<Frame> RunContext::Load(const Executable& executable) {
  const Plan& plan = executable.plan();
  Frame frame{&executable, executable.slots()};
  for (int i = 0; i < plan.topology.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const Memory arena, Lend(plan.topology.devices[i], plan.arena_bytes[i]));
    frame.slots[i] = arena.get();
  }
  if (executable.uses_streams()) ABSL_RETURN_IF_ERROR(LoadStreams({&frame.executable, 1}));
  return frame;
}

absl::Status RunContext::LoadStreams(std::span<const Executable* const> executables) {
  if (streams_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(streams_, comp_nodes_.gpus->NewStreams(run_status_));
  }
  ABSL_RETURN_IF_ERROR(streams_->Load(executables));
  const Topology& topology = comp_nodes_.topology;
  const bool thread_per_gpu = topology.has_transport && gpus_.size() > 1;
  for (int i = 0; thread_per_gpu && i < topology.size(); ++i) {
    if (!topology.OnGpu(i) || !topology.IsLocal(i)) continue;
    cursors_[i]->gpu_thread = &pool_.Dedicated(topology.devices[i].gpu);
  }
  return absl::OkStatus();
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
  streams_->Follow(gpus, streams);
  return run_status_.status();
}

absl::Status RunContext::Run(const Frame& frame, const RunRequest& request) {
  const Executable& executable = *frame.executable;
  const bool collective = messenger_ != nullptr && request.collective;
  frame_ = &frame;
  // Observers are notified of the graph's own work, and not of feeds and fetches.
  observers_ = request.options.observers;
  if (executable.plan().topology.host_driven) observers_ = {};
  run_status_.Reset(request.options, request.start);
  if (collective) ABSL_RETURN_IF_ERROR(messenger_->Begin(executable, run_status_));
  if (!request.readiness.ok()) {
    if (!collective) return request.readiness;
    run_status_.Fail("cannot start a run", request.readiness);
  }
  if (executable.uses_streams()) {
    streams_->Run({frame.slots, request.callers, observers_.empty()}, [&] { AdvanceCursors(); });
  } else {
    AdvanceCursors();
  }
  if (!collective) return run_status_.status();
  absl::Status status = messenger_->End();
  // Another process may have stopped before a message, which would then match one of a later run.
  if (!status.ok() && executable.uses_streams()) streams_->Disconnect();
  return status;
}

absl::Status RunContext::RunInOrder(std::span<const Frame> frames, const RunOptions& options,
                                    std::span<absl::Status> checked) {
  observers_ = {};
  run_status_.Reset(options, RunStatus::Clock::now());
  streams_->Run({.may_replay = false, .checked = checked}, [&] {
    for (const Frame& frame : frames) {
      if (run_status_.failed()) return;
      if (&frame != frames.data()) streams_->Advance();
      frame_ = &frame;
      AdvanceCursors();
    }
  });
  return run_status_.status();
}

absl::Status RunContext::Finish(const RunOptions& options) {
  run_status_.Reset(options, RunStatus::Clock::now());
  streams_->Finish();
  return run_status_.status();
}

void RunContext::AdvanceCursors() {
  const auto& lists = frame_->executable->lists();
  const auto cursors = std::span(cursors_).first(lists.size());
  for (Event& event : std::span(events_).first(2 * lists.size())) event.Reset();
  int busy = 0;
  for (int i = 0; i < Count(lists); ++i) {
    cursors[i]->Rewind(lists[i]);
    busy += lists[i].empty() ? 0 : 1;
  }
  running_ = busy;
  // The caller takes one cursor itself, so a plan with one list involves no other thread.
  Cursor* own = nullptr;
  for (const std::unique_ptr<Cursor>& cursor : cursors) {
    if (cursor->finished()) continue;
    if (own == nullptr && !cursor->has_own_thread()) {
      own = cursor.get();
    } else {
      cursor->Resume();
    }
  }
  // Only this thread waits for the count, so it need not wake the workers as `CountDown` would.
  if (own != nullptr && own->Advance()) --running_;
  ThreadPool::Patience patience;
  if (run_status_.polls()) patience = RunStatus::kPollInterval;
  while (!pool_.WorkUntilZero(running_, &run_status_, patience)) run_status_.PollIfDue();
}

// Returns how many of the leading actions a CUDA graph has replayed. A segment's events are all
// internal to it, so no cursor parks on them.
int RunContext::Replay(std::span<const Executable::Action> actions) {
  const int segment = actions[0].segment;
  actions = actions.first(frame_->executable->segments()[segment].length);
  const bool replayed = streams_->Replay(segment, [&](RunStatus& capture) {
    for (const Executable::Action& action : actions) {
      if (action.fn) {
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
  const Executable& executable = *frame_->executable;
  const LiveStep live{executable.plan(), *action.instruction, frame_->slots,
                      comp_nodes_.gpus.get()};
  Step step = action.step;
  step.live = &live;
  if (run_status.Stopped(step.node)) return;
  // Observers are told of a GPU's steps as they happen, not as they are queued.
  const auto catch_up = [&] {
    if (action.on_gpu && !observers_.empty()) streams_->Drain(action.queue, step.node);
  };
  try {
    catch_up();
    for (Observer* observer : observers_) observer->Before(step);
    action.fn({.slots = frame_->slots.data(),
               .inputs = action.inputs,
               .outputs = action.outputs,
               .scratch_address = action.scratch,
               .scratch_bytes = action.scratch_bytes,
               .team = executable.plan().team,
               .pool = &pool_,
               .run_status = &run_status,
               .label = step.node,
               .streams = executable.uses_streams() ? streams_.get() : nullptr,
               .queue = action.queue});
    catch_up();
    for (Observer* observer : observers_) observer->After(step);
  } catch (const std::bad_alloc&) {
    run_status.Fail(step.node, PastLimit("out of memory"));
  } catch (const std::exception& error) {
    run_status.Fail(step.node, absl::AbortedError(error.what()));
  } catch (...) {
    run_status.Fail(step.node, absl::AbortedError("an observer threw an exception"));
  }
}

}  // namespace plait::internal
