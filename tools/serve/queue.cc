#include "plait/tools/serve/queue.h"

namespace plait::serve {

Queue::Ticket::Ticket(Queue& queue) : queue_(queue) {
  const std::scoped_lock lock(queue_.mutex_);
  admitted_ = queue_.admitted_ < queue_.most_admitted_;
  if (admitted_) ++queue_.admitted_;
}

Queue::Ticket::~Ticket() {
  const std::scoped_lock lock(queue_.mutex_);
  if (admitted_) --queue_.admitted_;
  if (!running_) {
    std::erase(queue_.line_, this);
  } else if (queue_.line_.empty()) {
    --queue_.running_;
  } else {
    Ticket& next = *queue_.line_.front();
    queue_.line_.pop_front();
    next.running_ = true;
    next.called_.notify_one();
  }
}

bool Queue::Ticket::AwaitTurn(const std::function<bool()>& abandoned) {
  std::unique_lock lock(queue_.mutex_);
  running_ = queue_.running_ < queue_.most_running_;
  if (running_) {
    ++queue_.running_;
  } else {
    queue_.line_.push_back(this);
  }
  while (true) {
    const bool called = called_.wait_for(lock, kPollInterval, [this] { return running_; });
    lock.unlock();
    if (abandoned()) return false;
    if (called) return true;
    lock.lock();
  }
}

Queue::Load Queue::load() const {
  const std::scoped_lock lock(mutex_);
  return {admitted_ - running_, running_};
}

}  // namespace plait::serve
