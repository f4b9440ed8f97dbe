// Implements the messenger for a process group.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "plait/comm/process/process_group.h"
#include "plait/runtime/exec/messenger.h"

namespace plait::internal {

// After a failure every message is still sent, but empty, so all processes drain and the next run
// works. The run must hold the group's lock.
class RunMessages final : public Messenger {
 public:
  explicit RunMessages(ProcessGroup& group) : group_(group) {}

  absl::Status Begin(const Executable& executable, RunStatus& run_status) override;
  void Post(int comp_node, std::span<std::byte* const> slots) override;
  bool Await(int comp_node, int count) override;
  void Progress() override;
  absl::Status End() override;

 private:
  // Holds the messages of one comp node.
  struct Queue {
    std::span<const Executable::Message> messages;
    RequestList requests;
    std::vector<int> ends;  // For each posted message, it counts the requests up to its last.
  };

  bool PollAll();
  void ShareFailures();
  // Pauses, or gives up, after a poll that found something still in flight.
  void KeepWaiting();
  void GiveUp(const absl::Status& why);

  ProcessGroup& group_;
  RunStatus* run_status_ = nullptr;
  std::mutex mutex_;
  std::vector<Queue> queues_;  // Indexed by comp node.
  Backoff last_progress_;
  std::optional<Backoff> waiting_;
  ProcessGroup::Seconds reported_{};  // This is how long that wait was when it was last reported.
  std::optional<Backoff> overdue_;
  bool running_ = false;
  bool failed_elsewhere_ = false;
  absl::Status given_up_;
};

}  // namespace plait::internal
