// Defines a handle to CPU threads that several sessions use.
#pragma once

#include <memory>

#include "plait/runtime/base/status_fwd.h"

namespace plait {
namespace internal {
class ThreadPool;
}  // namespace internal

// Sessions that are compiled with copies of one handle share a pool, so that together they keep to
// its size. The threads start with the first session, and end with the last session or copy.
class SharedThreads {
 public:
  // The number means what `SessionOptions::threads` does.
  explicit SharedThreads(int threads = 0);

  int size() const;

  // Internal. It fails in a child of `fork`, which has none of its parent's threads.
  absl::StatusOr<std::shared_ptr<internal::ThreadPool>> Pool() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace plait
