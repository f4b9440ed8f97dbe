// One note from each process to every other. All then know the same, and so decide the same.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "plait/comm/transport/request_list.h"

namespace plait::internal {

// What a process is doing when it takes part in a round.
enum class Phase : uint8_t {
  kJoining,
  kCompiling,
  kLoading,
  kMeasuring,
  kBinding,
  kRunning,
  kFetching,
  kAgreeing,
  kLeaving,
};

// Unlike a collective of MPI's, it can tell who has not answered. It allocates nothing while the
// notes are empty.
class StatusExchange {
 public:
  static constexpr int kFirstFreeTag = 2;

  explicit StatusExchange(HostTransport& transport);

  void Open(Phase phase);
  // Only the first call counts. A failure's message takes the place of the text.
  void Announce(const absl::Status& status, std::string_view text = {});
  // Whether every note has come, and this process's own has gone.
  bool Poll();
  void Abandon();

  bool broken() const;
  // The processes whose notes have not come.
  std::vector<int> Silent() const;
  // The gravest news so far: a failure, the lowest rank's first, or else another topic.
  absl::Status Verdict() const;
  bool heard_of_failure() const { return heard_of_failure_; }
  bool heard_of_deadline() const { return heard_of_deadline_; }
  bool heard_of_leaving() const { return heard_of_leaving_; }
  // Whether some are in a run and some not, so that messages will never be met.
  bool split_by_run() const { return split_by_run_; }

  const std::string& text(int rank) const { return ranks_[rank].text; }

 private:
  struct Header {
    int64_t length;
    int32_t code;
    int32_t phase;
  };

  struct RankStatus {
    RequestList requests;
    Header header{};
    std::string text;
    bool here = false;
  };

  void Hear(int rank);

  HostTransport& transport_;
  Phase phase_ = Phase::kJoining;
  std::vector<RankStatus> ranks_;  // By rank. The letters of its own are those that it sends.
  bool heard_of_failure_ = false;
  bool heard_of_deadline_ = false;
  bool heard_of_leaving_ = false;
  bool split_by_run_ = false;
};

}  // namespace plait::internal
