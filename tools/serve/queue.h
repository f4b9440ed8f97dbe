// Bounds how many requests run, and how many wait. They run in the order that they are ready.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace plait::serve {

// How often a request that waits or runs asks whether its client is still there.
inline constexpr std::chrono::milliseconds kGlance(10);

class Queue {
 public:
  // A request's place, from before its body is read until its answer is made.
  class Ticket {
   public:
    explicit Ticket(Queue& queue);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // False if the queue was full.
    bool admitted() const { return admitted_; }

    // False if the request is abandoned first.
    bool AwaitTurn(const std::function<bool()>& abandoned);

   private:
    Queue& queue_;
    std::condition_variable called_;
    bool admitted_ = false;
    bool running_ = false;
  };

  struct Load {
    int waiting;
    int running;
  };

  Queue(int most_running, int most_waiting)
      : most_running_(most_running), most_admitted_(most_running + most_waiting) {}

  Load load() const;

 private:
  const int most_running_;
  const int most_admitted_;
  mutable std::mutex mutex_;
  int admitted_ = 0;
  int running_ = 0;
  std::deque<Ticket*> line_;
};

}  // namespace plait::serve
