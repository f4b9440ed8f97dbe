// The queue bounds how many requests run and how many wait. They run in the order they are ready.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace plait::serve {

// A request that waits or runs checks this often whether its client is still connected.
inline constexpr std::chrono::milliseconds kPollInterval(10);

class Queue {
 public:
  // A request holds a ticket from before its body is read until its answer is made.
  class Ticket {
   public:
    explicit Ticket(Queue& queue);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // This is false if the queue was full.
    bool admitted() const { return admitted_; }

    // Returns false if the request is abandoned before its turn.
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
