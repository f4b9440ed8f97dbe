#include "plait/graph/params/param_store.h"

#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status ParamStore::Transaction::Begin(
    const RunOptions& options, RunStatus::Clock::time_point start,
    absl::FunctionRef<absl::StatusOr<Params>(const Params&)> allocate) {
  RunStatus run_status;
  run_status.Reset(options, start);
  std::unique_lock lock(store_.mutex_);
  while (store_.stepping_) {
    lock.unlock();  // The caller's `poll` may read the params.
    if (run_status.Stopped("waiting for another run's updates")) return run_status.status();
    lock.lock();
    store_.step_ended_.wait_for(lock, std::chrono::milliseconds(10),
                                [&] { return !store_.stepping_; });
  }
  begun_ = store_.stepping_ = true;
  if (store_.spare_.use_count() == 1) {
    next_ = std::move(store_.spare_);
    return absl::OkStatus();
  }
  lock.unlock();
  ABSL_ASSIGN_OR_RETURN(Params fresh, allocate(*store_.current_));
  next_ = std::make_shared<Params>(std::move(fresh));
  return absl::OkStatus();
}

void ParamStore::Transaction::Commit(LossScale loss_scale) {
  const std::scoped_lock lock(store_.mutex_);
  store_.loss_scale_ = loss_scale;
  std::swap(store_.current_, next_);
  if (!std::exchange(store_.first_, false)) std::swap(store_.spare_, next_);
}

// The memory that a failed run wrote to is not reused, since a GPU may still be writing to it.
ParamStore::Transaction::~Transaction() {
  if (!begun_) return;
  const std::scoped_lock lock(store_.mutex_);
  store_.stepping_ = false;
  store_.step_ended_.notify_all();
}

ParamStore::Snapshot::Snapshot(const ParamStore& store) : store_(store) {
  const std::scoped_lock lock(store_.mutex_);
  params_ = store_.current_;
  loss_scale_ = store_.loss_scale_;
}

// The lock orders this reader before the step that finds the generation unused.
ParamStore::Snapshot::~Snapshot() {
  const std::scoped_lock lock(store_.mutex_);
  params_ = nullptr;
}

}  // namespace plait::internal
