// Defines the thread pool that all CPU work of a session, or of several, shares.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace plait::internal {

// Returns how many forks separate this process from the one that first called this. Unlike the
// process id, it costs a run no system call.
int Forks();

// Runs jobs on `threads - 1` workers and on whichever callers wait for their own jobs. It allocates
// nothing once built. An idle thread spins briefly, then sleeps.
class ThreadPool {
 public:
  class Job {
   public:
    virtual void Work() noexcept = 0;

   protected:
    ~Job() = default;

   private:
    friend class ThreadPool;
    const void* group_ = nullptr;
    int tickets_ = 0;
    Job* next_ = nullptr;
  };

  using Patience = std::optional<std::chrono::milliseconds>;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  // The first call starts one more worker, for jobs that no caller waits for.
  void StandInForCallers();

  // Returns a pool with one worker, which is always the same for a given `key`, for jobs that must
  // all run at the same time. That pool stops before this one does.
  ThreadPool& Dedicated(int key);

  // Schedules `tickets` calls of `job.Work()`. The job must not be posted already.
  void Post(Job& job, const void* group, int tickets = 1);

  // Takes back the job's tickets that no thread has claimed, and returns their number.
  int Withdraw(Job& job);

  // Returns when `remaining` is zero, working meanwhile on the jobs of `group`. It also returns,
  // with false, if it has slept for as long as `patience`.
  bool WorkUntilZero(const std::atomic<int>& remaining, const void* group, Patience patience = {});

  // Decrements a counter that a thread is waiting on in `WorkUntilZero`.
  void CountDown(std::atomic<int>& remaining);

 private:
  // A null `group` matches every job.
  Job* Claim(const void* group);
  void Unlink(Job** link);
  bool AwaitChange(uint64_t seen, Patience patience);
  void Announce();
  void AddWorker();
  void Join();

  std::mutex mutex_;
  Job* first_ = nullptr;
  Job** end_ = &first_;

  // This counter rises whenever a waiting thread may have something to do.
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::condition_variable wake_;

  std::atomic<int> open_ = 1;
  std::vector<std::thread> workers_;
  std::once_flag stand_in_;
  std::map<int, std::unique_ptr<ThreadPool>> dedicated_;
};

}  // namespace plait::internal
