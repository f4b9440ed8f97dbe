// The executor, and what one run at a time needs: arenas, events and the slots' addresses.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "plait/runtime/exec/executable.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

class RunMessages;

// Each of an executable's lists has a cursor, which any thread of the pool may move until it must
// wait. GPUs that a transport joins wait for each other without parking, so each has its own
// thread. After a failure the cursors skip all work but still record and wait, so every run drains.
class RunContext {
 public:
  RunContext(CompNodes comp_nodes, ThreadPool& pool);
  ~RunContext();

  // Makes room for `executable`, which must outlive its runs, and binds its constants.
  absl::Status Load(const Executable& executable);

  // A block that is the caller's until the next `Load`. The same calls then get the same blocks
  // back, if those are large enough.
  absl::StatusOr<Memory> Hold(int comp_node, int64_t bytes);

  int64_t bytes() const;
  // A `Load` must follow.
  void ReleaseMemory() { blocks_.clear(); }

  void Bind(int slot, std::byte* address) { slots_[slot] = address; }
  std::byte* AddressOf(int slot) const { return slots_[slot]; }

  // See Streams::Follow. It is for the caller's thread, whose default stream may be among
  // `streams`.
  absl::Status Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
                      const RunOptions& options);

  // Allocates nothing unless it fails. The timeout counts from `start`. With `callers`, it only
  // queues the work and has those streams wait for it, and `Finish` must follow. A run that is not
  // ready still drains, since other processes may have begun it.
  absl::Status Run(const RunOptions& options, RunStatus::Clock::time_point start,
                   const absl::Status& readiness = {}, std::span<const GpuStream> callers = {});
  absl::Status Finish(const RunOptions& options);
  bool abandoned() const { return streams_ != nullptr && streams_->abandoned(); }

 private:
  class Cursor;
  class Event;

  struct Block {
    Memory memory;
    int comp_node = kNone;
    int64_t bytes = 0;
  };

  void MoveCursors();
  int Replay(std::span<const Executable::Action> actions);
  void Perform(const Executable::Action& action, RunStatus& run_status) noexcept;

  CompNodes comp_nodes_;
  std::vector<Device> gpus_;  // This process's.
  ThreadPool& pool_;
  std::vector<Block> blocks_;
  size_t held_ = 0;
  std::vector<std::unique_ptr<Cursor>> cursors_;
  std::vector<Event> events_;  // By queue.
  std::unique_ptr<Streams> streams_;
  std::vector<std::byte*> slots_;
  const Executable* executable_ = nullptr;

  const RunOptions* options_ = nullptr;
  RunStatus run_status_;
  std::unique_ptr<RunMessages> messages_;
  std::atomic<int> running_ = 0;
};

}  // namespace plait::internal
