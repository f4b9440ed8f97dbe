// Implements the coordinator for several processes.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "plait/comm/process/coordinator.h"
#include "plait/comm/process/status_exchange.h"

namespace plait::internal {

// Once a process has failed to answer, the group is lost and every call fails.
class ProcessGroup final : public Coordinator {
 public:
  using Seconds = std::chrono::duration<double>;

  // A process has this long to answer once a run is past its deadline, is cancelled, or has waited
  // longer than ProcessOptions::patience.
  static constexpr std::chrono::seconds kGrace{1};

  static absl::StatusOr<std::shared_ptr<ProcessGroup>> Join(
      std::unique_ptr<HostTransport> transport, ProcessOptions options);
  // Notifies the other processes, unless one of them has left already, and closes the transport.
  absl::Status Leave(const absl::Status& status);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int sharing_cores() const override { return sharing_cores_; }
  // These return the index of `rank` among the processes on its host, and their number.
  int HostRankOf(int rank) const;
  int HostSizeOf(int rank) const;

  std::unique_lock<std::recursive_mutex> Lock() override { return std::unique_lock(mutex_); }
  void SetDeadline(const RunOptions& options, RunStatus::Clock::time_point start) override {
    deadline_.Reset(options, start);
  }
  absl::StatusOr<std::vector<std::string>> Gather(Phase phase,
                                                  absl::StatusOr<std::string> text) override;
  absl::Status Compare(Phase phase, const absl::Status& status, Describe describe) override;
  size_t last_compared() const override { return last_compared_; }
  int NewId() override { return ++last_id_; }
  std::unique_ptr<Messenger> NewMessenger() override;
  bool abandoned_messages() const override { return absl::IsUnavailable(lost_); }

 private:
  friend class RunMessages;

  ProcessGroup(std::unique_ptr<HostTransport> transport, ProcessOptions options);

  // Returns whether a wait has become long, or twice as long as when it was last `reported`.
  bool IsLong(Seconds waited, Seconds reported) const;
  void ReportWait(std::span<const int> ranks, Seconds waited) const;
  absl::Status Unanswered(std::span<const int> ranks, Seconds waited) const;
  // Returns the result of a status exchange that has completed.
  absl::Status Conclude();
  // Gives up on the other processes for good, and returns `why`.
  absl::Status Lose(const absl::Status& why);

  std::unique_ptr<HostTransport> transport_;
  const int rank_;
  const int size_;
  const ProcessOptions options_;
  std::vector<std::string> hosts_;  // Indexed by rank.
  int sharing_cores_ = 1;

  std::recursive_mutex mutex_;
  StatusExchange exchange_;
  RunStatus deadline_;
  size_t last_compared_ = 0;
  int last_id_ = 0;
  bool closed_ = false;
  absl::Status lost_;
};

}  // namespace plait::internal
