#include "plait/graph/session/context_pool.h"

#include <utility>

namespace plait::internal {

std::unique_ptr<RunContext> ContextPool::Take() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) {
    idle_.reserve(++made_);  // Then returning the context cannot fail.
    return New();
  }
  std::unique_ptr<RunContext> context = std::move(idle_.back());
  idle_.pop_back();
  idle_bytes_ -= context->bytes();
  return context;
}

void ContextPool::Return(std::unique_ptr<RunContext> context) noexcept {
  std::unique_lock lock(mutex_);
  if (idle_bytes_ + context->bytes() > most_bytes_) {
    lock.unlock();  // Freeing may wait for a GPU.
    context->ReleaseMemory();
    lock.lock();
  }
  idle_bytes_ += context->bytes();
  // Contexts that have memory are taken first.
  const auto place = context->bytes() > 0 ? idle_.end() : idle_.begin();
  idle_.insert(place, std::move(context));
}

void ContextPool::ReleaseIdleMemory() {
  const std::scoped_lock lock(mutex_);
  for (const std::unique_ptr<RunContext>& context : idle_) context->ReleaseMemory();
  idle_bytes_ = 0;
}

int64_t ContextPool::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

}  // namespace plait::internal
