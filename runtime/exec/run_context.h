// Defines the executor, and the memory, events and streams that one run at a time needs.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "plait/runtime/exec/executable.h"
#include "plait/runtime/exec/messenger.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

// Holds an executable, and the address of each of its slots.
struct Frame {
  const Executable* executable = nullptr;
  std::vector<std::byte*> slots;
};

struct RunRequest {
  const RunOptions& options;
  RunStatus::Clock::time_point start;  // The timeout counts from here.
  // A run that is not ready does no work. It still drains, since other processes may have begun it.
  absl::Status readiness;
  // If there are any streams here, the run only queues its work and makes them wait for it.
  // `Finish` must follow.
  std::span<const GpuStream> callers;
  bool collective = true;  // If so, the other processes run their parts of the plan too.
};

// Each of an executable's lists has a cursor, which any thread of the pool may advance until it
// must wait. GPUs that a transport joins wait for each other without parking, so each has its own
// thread. After a failure the cursors skip all work but still record and wait, so every run drains.
class RunContext {
 public:
  // The messenger is null if all comp nodes are in this process.
  RunContext(CompNodes comp_nodes, ThreadPool& pool, std::unique_ptr<Messenger> messenger);
  ~RunContext();

  const CompNodes& comp_nodes() const { return comp_nodes_; }

  // Lends a block of memory until the next `Recycle`. The same calls then get the same blocks back,
  // if those are large enough.
  absl::StatusOr<Memory> Lend(Device device, int64_t bytes);
  void Recycle() { lent_ = 0; }
  void ReleaseMemory();
  int64_t bytes() const;

  // Returns a frame that has the executable's constants, and arenas from `Lend`. The executable
  // must outlive its runs. Of those that use GPU streams, only the one loaded last may be run.
  absl::StatusOr<Frame> Load(const Executable& executable);

  // Prepares for `RunInOrder`. Once it has returned, no abandoned work uses the context's memory.
  absl::Status LoadStreams(std::span<const Executable* const> executables);

  // See Streams::Follow. Call it on the caller's thread, whose default stream may be in `streams`.
  absl::Status Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
                      const RunOptions& options);

  // Runs the frame's executable. It allocates nothing unless it fails.
  absl::Status Run(const Frame& frame, const RunRequest& request);
  // Queues the frames on the GPUs, one after another, and waits once. A frame whose data fails a
  // check gets that error in `checked`, and the others go on. The run must not span processes.
  absl::Status RunInOrder(std::span<const Frame> frames, const RunOptions& options,
                          std::span<absl::Status> checked);
  absl::Status Finish(const RunOptions& options);
  // Returns whether a GPU may still be working on a run that was interrupted.
  bool abandoned() const { return streams_ != nullptr && streams_->abandoned(); }

 private:
  class Cursor;
  class Event;

  struct Block {
    Memory memory;
    Device device;
    int64_t bytes = 0;
  };

  void AdvanceCursors();
  int Replay(std::span<const Executable::Action> actions);
  void Perform(const Executable::Action& action, RunStatus& run_status) noexcept;

  CompNodes comp_nodes_;
  std::vector<Device> gpus_;  // These are the GPUs of this process.
  ThreadPool& pool_;
  std::vector<Block> blocks_;
  size_t lent_ = 0;
  std::vector<std::unique_ptr<Cursor>> cursors_;  // Indexed by list.
  std::vector<Event> events_;                     // Indexed by queue.
  RunStatus run_status_;
  std::unique_ptr<Streams> streams_;
  std::unique_ptr<Messenger> messenger_;

  // These describe the run in progress.
  const Frame* frame_ = nullptr;
  std::span<Observer* const> observers_;
  std::atomic<int> running_ = 0;
};

}  // namespace plait::internal
