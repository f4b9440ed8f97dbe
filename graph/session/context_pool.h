// Holds the run contexts that a session keeps between runs.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "plait/comm/process/coordinator.h"
#include "plait/runtime/exec/run_context.h"

namespace plait::internal {

// The pool grows to the greatest number of concurrent runs so far. Any thread may use it.
class ContextPool {
 public:
  ContextPool(const CompNodes& comp_nodes, ThreadPool& threads, Coordinator& coordinator,
              int64_t most_bytes)
      : comp_nodes_(comp_nodes),
        threads_(threads),
        coordinator_(coordinator),
        most_bytes_(most_bytes) {}

  // Returns a context outside the pool, for work that must leave the pool's memory as it is.
  std::unique_ptr<RunContext> New() const {
    return std::make_unique<RunContext>(comp_nodes_, threads_, coordinator_.NewMessenger());
  }
  std::unique_ptr<RunContext> Take();
  // Takes a context back. It keeps its memory if the idle contexts then stay within the limit.
  void Return(std::unique_ptr<RunContext> context) noexcept;

  void ReleaseIdleMemory();
  int64_t idle_bytes() const;

 private:
  const CompNodes& comp_nodes_;
  ThreadPool& threads_;
  Coordinator& coordinator_;
  const int64_t most_bytes_;

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<RunContext>> idle_;
  int64_t idle_bytes_ = 0;
  size_t made_ = 0;
};

}  // namespace plait::internal
