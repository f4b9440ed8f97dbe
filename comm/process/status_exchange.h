// All-gathers one status from each process, so that all of them make the same decision.
#pragma once

#include <array>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "plait/comm/process/coordinator.h"
#include "plait/comm/transport/request_list.h"

namespace plait::internal {

// Unlike an MPI collective, a status exchange can tell which ranks have not answered. It allocates
// nothing while the statuses are OK and have no text.
class StatusExchange {
 public:
  static constexpr int kFirstFreeTag = 2;
  static constexpr Phase kRunning = "running";
  static constexpr Phase kLeaving = "leaving";

  explicit StatusExchange(HostTransport& transport);

  void Open(Phase phase);
  // Sends this process's status. Only the first call counts, and a failure's message replaces
  // `text`.
  void Announce(const absl::Status& status, std::string_view text = {});
  // Returns whether every status has arrived, and this process's own has been sent.
  bool Poll();
  void Abandon();

  bool broken() const;
  // Returns the ranks whose statuses have not arrived.
  std::vector<int> Silent() const;
  // Returns the failure of the lowest rank so far, or else an error if a rank is in another phase.
  absl::Status Result() const;
  bool heard_of_failure() const { return heard_of_failure_; }
  bool heard_of_deadline() const { return heard_of_deadline_; }
  bool heard_of_leaving() const { return heard_of_leaving_; }
  // Returns whether only some processes are in a run, so that its messages will never be matched.
  bool split_by_run() const { return split_by_run_; }

  const std::string& text(int rank) const { return ranks_[rank].text; }

 private:
  struct Header {
    Phase phase() const { return phase_text.data(); }

    int64_t length;
    int32_t code;
    std::array<char, 28> phase_text;  // It ends with a zero.
    // Only the used part of this is sent. Most texts fit, and so need no second message.
    std::array<char, 984> text_start;
  };

  struct RankStatus {
    RequestList requests;  // In this process's own entry, these are its sends.
    Header header{};
    std::string text;
    bool here = false;
  };

  void Receive(int rank);

  HostTransport& transport_;
  Phase phase_;
  std::vector<RankStatus> ranks_;
  bool heard_of_failure_ = false;
  bool heard_of_deadline_ = false;
  bool heard_of_leaving_ = false;
  bool split_by_run_ = false;
};

}  // namespace plait::internal
