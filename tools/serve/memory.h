// Divides the server's memory, and keeps the allocator from holding more.
#pragma once

#include <cstdint>
#include <optional>

#include "plait/plait.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

// The limit covers the program, the weights, the sessions' caches, and a budget for requests.
class MemoryLimit {
 public:
  // This tunes the process's allocator.
  explicit MemoryLimit(const Options& options);

  int64_t bytes() const { return bytes_; }
  // Returns what all sessions together may keep for later runs.
  int64_t cache_bytes() const { return cache_bytes_; }

  // Returns a budget of what is left beside sessions that keep so much.
  absl::StatusOr<MemoryBudget> BudgetBeside(int64_t session_bytes) const;

  // Returns a limit that holds such weights and their caches, and leaves requests an eighth.
  int64_t EnoughFor(int64_t weight_bytes) const;

  // Gives freed memory back to the system if the process is near the limit.
  void Trim() const;

 private:
  int64_t CacheBytesAt(int64_t limit) const;

  const bool given_;
  const std::optional<int64_t> given_cache_;
  const int64_t bytes_;
  const int64_t cache_bytes_;
};

// Describes the host memory of a session.
struct SessionMemory {
  static SessionMemory Of(const Session& session, const Graph& graph,
                          const SessionOptions& settings);

  int64_t weights;  // Its params and their packed copies take at most so much, under any limit.
  int64_t kept;     // It keeps so much under its limit, with its caches.
};

// Returns a bound on `SessionMemory::weights` that needs no session.
int64_t MostWeightBytes(const Graph& graph, const SessionOptions& settings);

}  // namespace plait::serve
