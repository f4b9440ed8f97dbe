// Defines what the handles of the C API hold.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "plait/tools/api/c/boundary.h"

// NOLINTBEGIN(readability-identifier-naming)
struct plait_graph {
  plait::Graph graph;
  std::optional<plait::internal::Descriptions> found;
};

struct plait_processes {
  plait::Processes processes;
};

struct plait_pool {
  plait::SharedThreads threads;
  std::optional<plait::MemoryBudget> budget;
};

struct plait_batcher {
  plait::Batcher batcher;
};

struct plait_request {
  std::stop_source stop;
  std::shared_future<absl::StatusOr<plait::TensorMap>> answer;
};

struct plait_session {
  plait::Session session;
  std::vector<std::string> devices;   // They are dealt to the mesh's positions round-robin.
  std::optional<int> first_position;  // It is this process's, if the session has processes.
  plait::internal::Descriptions inputs{session.inputs()};
  plait::internal::Descriptions outputs{session.output_types()};
  plait::internal::Descriptions states{session.states()};
  std::vector<std::string> dims;
};

struct plait_state {
  plait::State state;
};

struct plait_trace {
  plait::Trace trace;
};
// NOLINTEND(readability-identifier-naming)

namespace plait::internal {

// Holds what limits and observes the executions of a run or a generator.
struct RunControl {
  absl::Status Begin(double timeout_seconds, bool check_nan, plait_trace* trace) {
    ABSL_ASSIGN_OR_RETURN(options.timeout, TimeoutOf(timeout_seconds));
    if (check_nan && nan_check == nullptr) nan_check = NewNanCheck();
    options.observers.clear();
    if (check_nan) options.observers.push_back(nan_check.get());
    if (trace != nullptr) options.observers.push_back(&trace->trace);
    const std::scoped_lock lock(mutex);
    options.stop = stop.get_token();
    return absl::OkStatus();
  }

  // Resets the stop source if it cancelled this work, so that a cancellation applies only once.
  absl::Status Ended(absl::Status status) {
    const std::scoped_lock lock(mutex);
    if (absl::IsCancelled(status)) stop = {};
    return status;
  }

  void Cancel() {
    const std::scoped_lock lock(mutex);
    stop.request_stop();
  }

  std::mutex mutex;  // It guards `stop`.
  std::stop_source stop;
  std::unique_ptr<Observer> nan_check;
  // These are the last call's, kept so that a warm call does not allocate.
  RunOptions options;
};

}  // namespace plait::internal

// NOLINTBEGIN(readability-identifier-naming)
struct plait_run : plait::internal::RunControl {
  plait::BoundRun run;  // It is destroyed before the base, which its work may still use.
  bool queued = false;
};

struct plait_generator : plait::internal::RunControl {
  plait::Generator generator;
};
// NOLINTEND(readability-identifier-naming)
