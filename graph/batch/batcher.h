// Runs the requests of many callers on one session. docs/batching.md has the rules.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "plait/graph/session/session.h"
#include "plait/runtime/base/memory_budget.h"

namespace plait {
namespace internal {
class Dispatcher;
}

struct BatcherOptions {
  // The host memory of runs, answers and states is reserved from this. An answer keeps its bytes
  // until the last copy of its tensors is dropped. Params and the caller's inputs are not counted.
  std::optional<MemoryBudget> budget;
  // Requests share a run up to this many rows, or tokens, in all. A larger request is cut into
  // pieces of this size, if its rows are independent. 0 chooses by the session's devices.
  int64_t max_rows = 0;
  // At most this many runs are in progress at once. 0 is as many as the threads allow.
  int max_running = 0;
  // A request that finds this many others waiting is refused with kUnavailable.
  int max_waiting = 4096;
};

struct BatcherStats {
  int waiting = 0;  // These two count requests, as they are now.
  int running = 0;
  int64_t requests = 0;  // This counts the requests that have ended, in any way.
  int64_t failures = 0;
  int64_t runs = 0;
  int64_t joined = 0;  // This many requests have shared their run with another.
  int64_t rows = 0;
  // These are sums over the requests that have ended.
  std::chrono::duration<double> queue_time{};
  std::chrono::duration<double> run_time{};
  bool device_lost = false;  // No run can succeed until the process restarts.
};

// A batcher joins waiting requests into one run, and on the CPU gives each the bits that it would
// get alone. Its copies share one queue, and any thread may use them. Destroying the last copy
// cancels the requests that wait, and waits for those that are running.
class Batcher {
 public:
  struct Request {
    // These are converted as by `Session::Run`. Their memory must not change until the answer.
    TensorMap inputs;
    std::vector<std::string> outputs;                      // If this is empty, all are computed.
    std::optional<std::chrono::duration<double>> timeout;  // It counts from the call.
    std::stop_token stop;
    DimSizes dims;  // These size the dims that no input has.
    // Requests that follow one another may keep the graph's states here. If the state is empty, the
    // batcher fills it with zeros before the run.
    std::shared_ptr<State> state;
    // This is its age when memory is short, if it has already waited in the caller's own queue.
    std::optional<MemoryBudget::Time> arrival;
  };

  using Callback = std::function<void(absl::StatusOr<TensorMap>)>;

  // The session must not span processes.
  static absl::StatusOr<Batcher> Create(Session session, const BatcherOptions& options = {});

  // Queues a request, without planning or waiting. `on_done` is called exactly once: on one of the
  // library's threads, or before this returns if the request is refused. It may submit requests,
  // but must not throw or wait, since it holds up other answers.
  void Submit(Request request, Callback on_done) const;

  // Submits a request and waits for its answer, calling `poll` as `RunOptions::poll` describes.
  absl::StatusOr<TensorMap> Run(Request request, const std::function<void()>& poll = {}) const;

  const Session& session() const;
  BatcherStats stats() const;

 private:
  explicit Batcher(std::shared_ptr<internal::Dispatcher> dispatcher)
      : dispatcher_(std::move(dispatcher)) {}

  std::shared_ptr<internal::Dispatcher> dispatcher_;
};

}  // namespace plait
