// Holds a batcher's queue, and decides which requests run next and on which thread.
#pragma once

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "plait/graph/batch/runner.h"

namespace plait::internal {

// A turn is one job of the session's thread pool, in which a worker takes some tasks and runs them,
// and idle workers help with its kernels. Each turn queues behind those of the pool's other
// batchers. Long runs take their turns on one more thread, so they never occupy all the workers.
class Dispatcher {
 public:
  Dispatcher(Session session, const BatcherOptions& options);
  ~Dispatcher();

  // Destroys a dispatcher, from any thread.
  static void Release(Dispatcher* dispatcher) noexcept;

  const Runner& runner() const { return runner_; }
  void Submit(Batcher::Request request, Batcher::Callback on_done);
  BatcherStats stats() const;

 private:
  using Clock = Task::Clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Lane final : ThreadPool::Job {
    Lane(Dispatcher& owner, ThreadPool& threads, bool long_runs)
        : dispatcher(owner), pool(threads), is_long(long_runs) {}
    void Work() noexcept override { dispatcher.TakeTurn(*this); }

    Dispatcher& dispatcher;
    ThreadPool& pool;
    const bool is_long;
    bool posted = false;
    int running = 0;
  };

  // These tasks would share a run.
  struct Choice {
    std::vector<Tasks::iterator> tasks;
    int64_t rows = 0;
    double load = 0;
    // This is their group if the run is thin: if more rows would make it hardly any longer.
    const Group* thin = nullptr;
  };

  void TakeTurn(Lane& lane);
  void Watch();

  // These need the lock, and those that take it release it meanwhile.
  void AdmitArrivals(Lock& lock);
  void RunChoice(const Choice& choice, Lock& lock);
  Choice Choose(const Lane& lane);
  // Queues the tasks that need a turn, and answers the others.
  void Settle(Tasks& tasks, Lock& lock);
  void SetAlarm(Clock::time_point time);
  void SetAlarmFor(const Task& task);
  void PostTurns();
  int waiting() const { return Count(arrived_) + being_planned_ + Count(ready_) + Count(starved_); }

  Runner runner_;
  const double thin_load_;
  const int max_turns_;
  const int max_waiting_;

  mutable std::mutex mutex_;
  Tasks arrived_;  // These have no plan yet.
  Tasks ready_;    // These are in the order of `due`.
  Tasks starved_;
  int being_planned_ = 0;
  // This is the virtual time of fair queuing: the load that each task would have had run by now, if
  // all shared the device equally. A task is due when it would finish, so small ones overtake.
  double clock_ = 0;
  std::array<Lane, 2> lanes_;
  int turns_ = 0;  // These are posted or in progress.
  std::vector<const Group*> thin_runs_;
  BatcherStats stats_;
  bool closed_ = false;

  // The watcher sleeps until its alarm. It ends the waiting tasks that are no longer wanted, and
  // lets the starved ones try again.
  Clock::time_point alarm_ = Clock::time_point::max();
  std::condition_variable alarm_changed_;
  std::thread watcher_;
};

}  // namespace plait::internal
