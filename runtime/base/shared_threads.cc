#include "plait/runtime/base/shared_threads.h"

#include <mutex>

#include <absl/status/statusor.h>

#include "plait/runtime/base/device.h"
#include "plait/runtime/base/thread_pool.h"

namespace plait {

struct SharedThreads::Shared {
  bool inherited() const { return internal::Forks() != forks; }

  const int size;
  const int forks = internal::Forks();
  std::mutex mutex;
  std::optional<internal::ThreadPool> pool;
};

SharedThreads::SharedThreads(int threads)
    : shared_(new Shared{threads == 0 ? DefaultThreads() : threads}, [](const Shared* ended) {
        // A child would wait for ever to join its parent's threads.
        if (!ended->inherited()) delete ended;
      }) {}

int SharedThreads::size() const { return shared_->size; }

absl::StatusOr<std::shared_ptr<internal::ThreadPool>> SharedThreads::Pool() const {
  if (shared_->inherited()) {
    return absl::FailedPreconditionError(
        "shared threads do not survive a fork; make new ones in the child");
  }
  const std::scoped_lock lock(shared_->mutex);
  if (!shared_->pool) shared_->pool.emplace(shared_->size);
  return std::shared_ptr<internal::ThreadPool>(shared_, &*shared_->pool);
}

}  // namespace plait
