#include "plait/runtime/base/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <utility>

#include <hwy/cache_control.h>

namespace plait::internal {
namespace {

// This is long enough to bridge the gap between two kernels, which is far shorter than a wake-up.
constexpr std::chrono::microseconds kSpinTime(200);

}  // namespace

int Forks() {
  static int forks = 0;
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) AddWorker();
  } catch (...) {
    Join();
    throw;
  }
}

ThreadPool::~ThreadPool() { Join(); }

void ThreadPool::AddWorker() {
  workers_.emplace_back([this] { WorkUntilZero(open_, nullptr); });
}

void ThreadPool::StandInForCallers() { std::call_once(stand_in_, &ThreadPool::AddWorker, this); }

ThreadPool& ThreadPool::Dedicated(int key) {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<ThreadPool>& pool = dedicated_[key];
  if (pool == nullptr) pool = std::make_unique<ThreadPool>(2);
  return *pool;
}

void ThreadPool::Join() {
  dedicated_.clear();
  CountDown(open_);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Post(Job& job, const void* group, int tickets) {
  {
    const std::scoped_lock lock(mutex_);
    job.group_ = group;
    job.tickets_ = tickets;
    job.next_ = nullptr;
    *std::exchange(end_, &job.next_) = &job;
  }
  Announce();
}

int ThreadPool::Withdraw(Job& job) {
  const std::scoped_lock lock(mutex_);
  if (job.tickets_ == 0) return 0;
  Job** link = &first_;
  while (*link != &job) link = &(*link)->next_;
  Unlink(link);
  return std::exchange(job.tickets_, 0);
}

bool ThreadPool::WorkUntilZero(const std::atomic<int>& remaining, const void* group,
                               Patience patience) {
  while (true) {
    const uint64_t seen = changes_;
    if (remaining == 0) return true;
    if (Job* job = Claim(group)) {
      job->Work();
    } else if (!AwaitChange(seen, patience)) {
      return false;
    }
  }
}

void ThreadPool::CountDown(std::atomic<int>& remaining) {
  if (--remaining == 0) Announce();
}

ThreadPool::Job* ThreadPool::Claim(const void* group) {
  const std::scoped_lock lock(mutex_);
  for (Job** link = &first_; *link != nullptr; link = &(*link)->next_) {
    Job* job = *link;
    if (group != nullptr && job->group_ != group) continue;
    if (--job->tickets_ == 0) Unlink(link);
    return job;
  }
  return nullptr;
}

void ThreadPool::Unlink(Job** link) {
  *link = (*link)->next_;
  if (*link == nullptr) end_ = link;
}

bool ThreadPool::AwaitChange(uint64_t seen, Patience patience) {
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (changes_ != seen) return true;
    hwy::Pause();
  } while (std::chrono::steady_clock::now() < give_up);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  const auto changed = [&] { return changes_ != seen; };
  if (patience) {
    wake_.wait_for(lock, *patience, changed);
  } else {
    wake_.wait(lock, changed);
  }
  --sleepers_;
  return changed();
}

void ThreadPool::Announce() {
  // A sleeper increments `sleepers_` before it reads `changes_`, so no wake-up is lost.
  ++changes_;
  if (sleepers_ == 0) return;
  const std::scoped_lock lock(mutex_);
  wake_.notify_all();
}

}  // namespace plait::internal
