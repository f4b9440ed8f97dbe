// Declares the one interface between a session and the other processes that share its mesh.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "plait/comm/process/processes.h"
#include "plait/runtime/exec/messenger.h"

namespace plait::internal {

// A phase says what a process is doing when it makes a collective call, such as "binding inputs".
// Processes that meet in different phases are out of step, and their errors say so.
using Phase = std::string_view;

// Holds values that must be the same in every process. Each has a name, for the error if it is not.
using Fingerprint = std::vector<std::pair<std::string, std::string>>;

// This class is the coordinator of a single process, and does nothing. `ProcessGroup` overrides it.
// There, every process must make the same calls in the same order, while it holds `Lock()`, and
// each call returns the same failure to all.
class Coordinator {
 public:
  using Describe = absl::FunctionRef<Fingerprint()>;

  static std::shared_ptr<Coordinator> For(const std::optional<Processes>& processes);

  virtual ~Coordinator() = default;

  virtual int rank() const { return 0; }
  virtual int size() const { return 1; }
  // Returns how many processes, this one included, run on the same cores.
  virtual int sharing_cores() const { return 1; }

  // Keeps this process's other threads from making collective calls.
  virtual std::unique_lock<std::recursive_mutex> Lock() { return {}; }
  // Makes the calls that follow obey a run's timeout and stop token.
  virtual void SetDeadline(const RunOptions& /*options*/, RunStatus::Clock::time_point /*start*/) {}

  // Returns every process's text, by rank.
  virtual absl::StatusOr<std::vector<std::string>> Gather(Phase /*phase*/,
                                                          absl::StatusOr<std::string> text) {
    if (!text.ok()) return text.status();
    return std::vector{*std::move(text)};
  }
  // Returns the first failure that any process has, or else an error if their fingerprints differ.
  virtual absl::Status Compare(Phase /*phase*/, const absl::Status& status, Describe /*describe*/) {
    return status;
  }
  absl::Status Agree(Phase phase, const absl::Status& status) {
    return Compare(phase, status, [] { return Fingerprint(); });
  }
  // Identifies the fingerprint that was compared last. Repeating a run needs no comparison while
  // this is the run's own.
  virtual size_t last_compared() const { return 0; }
  // Returns a new number, which is the same in every process.
  virtual int NewId() { return 0; }

  virtual std::unique_ptr<Messenger> NewMessenger() { return nullptr; }
  // Returns whether any messages were abandoned, and so may still use their memory at any time.
  virtual bool abandoned_messages() const { return false; }
};

// Keeps alive the memory that an abandoned message may still use.
void LeakOnPurpose(std::shared_ptr<const void> memory);

}  // namespace plait::internal
