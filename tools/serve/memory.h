// Divides the server's memory, and keeps the allocator from holding more.
#pragma once

#include <cstdint>

#include "plait/plait.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

// The limit covers the program, the weights, the sessions' caches, and a budget for requests.
class MemoryLimit {
 public:
  // This tunes the process's allocator.
  explicit MemoryLimit(const Options& options);

  // Returns what all sessions together may keep for later runs.
  int64_t cache_bytes() const { return cache_bytes_; }

  // Returns a budget of what is left beside sessions that keep so much.
  absl::StatusOr<MemoryBudget> BudgetBeside(int64_t session_bytes) const;

  // Gives freed memory back to the system if the process is near the limit.
  void Trim() const;

 private:
  const bool given_;
  const int64_t bytes_;
  const int64_t cache_bytes_;
};

// Returns the host memory that a session keeps: its params, their packed copies and its caches.
int64_t BytesKeptBy(const Session& session, const Graph& graph, const SessionOptions& settings);

}  // namespace plait::serve
