// The processes that run a mesh together, and what they settle outside a run.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/comm/process/status_exchange.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

// For memory that an abandoned message may still use.
void LeakOnPurpose(std::shared_ptr<const void> memory);

// Every process must make the same calls in the same order, and each call returns the same failure
// to all. Once one has not answered, the group is lost and every call fails.
class ProcessGroup {
 public:
  using Seconds = std::chrono::duration<double>;
  // Each has a name, for when the processes differ in it.
  using Fingerprint = std::vector<std::pair<std::string, std::string>>;

  // How long a process has to answer once a run is past its deadline, cancelled or out of patience.
  static constexpr std::chrono::seconds kGrace{1};

  // ProcessOptions describes these.
  struct Patience {
    Seconds limit;
    Seconds long_wait;
    std::function<void(std::string_view)> on_long_wait;
  };

  struct Block {
    int owner;
    std::byte* data;
    int64_t bytes;
  };

  static absl::StatusOr<std::shared_ptr<ProcessGroup>> Join(
      std::unique_ptr<HostTransport> transport, Patience patience);

  int rank() const { return rank_; }
  int size() const { return size_; }
  // Those that have this process's host, and those that have its cores too; itself included.
  int HostRankOf(int rank) const;
  int HostSizeOf(int rank) const;
  int sharing_cores() const { return sharing_cores_; }

  // Holds off the process's other threads. All that follows needs it.
  std::unique_lock<std::recursive_mutex> TakeTurn() { return std::unique_lock(turn_); }

  // Has the rounds that follow heed a run's timeout and stop token, as its own messages do.
  void BoundBy(const RunOptions& options, RunStatus::Clock::time_point start) {
    bound_.Reset(options, start);
  }

  // Everyone's text, by rank.
  absl::StatusOr<std::vector<std::string>> Gather(Phase phase, absl::StatusOr<std::string> text);
  absl::Status Agree(Phase phase, const absl::Status& status, const Fingerprint& fingerprint = {});
  // Fills in everyone's copy of each parcel from its owner's. All must just have agreed.
  absl::Status Broadcast(std::span<const Block> blocks);
  // Tells the others, unless one of them has left already, and closes the wire.
  absl::Status Leave(const absl::Status& status);

  // The processes' last agreement on what to run.
  size_t agreed_run = 0;
  int sessions = 0;

  // For the traffic of a run.
  HostTransport& transport() { return *transport_; }
  StatusExchange& exchange() { return exchange_; }
  Seconds patience() const { return patience_.limit; }
  // Whether a wait has become long, or twice as long as `reported`, when it was last reported.
  bool IsLong(Seconds waited, Seconds reported) const;
  void ReportWait(std::span<const int> ranks, Seconds waited) const;
  // Of a round that has ended.
  absl::Status Conclude();
  // Gives up on the others, for good.
  absl::Status Lose(const absl::Status& why);
  absl::Status Unanswered(std::span<const int> ranks, Seconds waited) const;
  const absl::Status& lost() const { return lost_; }
  bool abandoned_messages() const { return absl::IsUnavailable(lost_); }

 private:
  ProcessGroup(std::unique_ptr<HostTransport> transport, Patience patience);

  std::unique_ptr<HostTransport> transport_;
  const int rank_;
  const int size_;
  const Patience patience_;
  std::vector<std::string> hosts_;  // By rank.
  int sharing_cores_ = 1;

  std::recursive_mutex turn_;
  StatusExchange exchange_;
  RunStatus bound_;
  bool closed_ = false;
  absl::Status lost_;
};

}  // namespace plait::internal
