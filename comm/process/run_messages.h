// The messages of one run between CPU comp nodes of different processes, and its ending on all.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "plait/comm/process/process_group.h"
#include "plait/runtime/exec/executable.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

// After a failure every message is still sent, but blank, so all processes drain and the next run
// works. Any thread of the run may call this, while the run has the group's turn.
class RunMessages {
 public:
  RunMessages(ProcessGroup& group, RunStatus& run_status)
      : group_(group), run_status_(run_status) {}

  void Load(const Executable& executable);
  absl::Status Begin();

  // Starts the comp node's next message.
  void Post(int comp_node, std::span<std::byte* const> slots);
  // Whether the comp node's first `requests` have ended, or been given up. It waits only briefly,
  // since the peer may be waiting for another comp node of this process.
  bool Await(int comp_node, int requests);
  // Keeps messages moving during long kernels. True once the run has failed, here or elsewhere.
  bool Watch();

  // Waits for the other processes, and returns the status that all of them get.
  absl::Status End();

 private:
  struct Lane {
    std::span<const Executable::Message> messages;
    RequestList requests;
    int next = 0;
  };

  bool PollAll();
  void ShareNews();
  // After a poll that found something still under way.
  void KeepWaiting();
  void GiveUp(const absl::Status& why);

  ProcessGroup& group_;
  RunStatus& run_status_;
  std::mutex mutex_;
  std::vector<Lane> lanes_;  // By comp node.
  Backoff last_watch_;
  std::optional<Backoff> waiting_;
  ProcessGroup::Seconds reported_{};  // How long that wait was when it was last reported.
  std::optional<Backoff> overdue_;
  bool moving_ = false;  // Between `Begin` and `End`.
  bool failed_elsewhere_ = false;
  absl::Status given_up_;
};

}  // namespace plait::internal
