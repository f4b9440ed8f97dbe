// Runs the requests that a batcher has chosen, within its memory budget.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "plait/graph/batch/batcher.h"
#include "plait/graph/batch/planner.h"

namespace plait::internal {

// A task is a request, from its arrival to its answer.
struct Task {
  using Clock = RunStatus::Clock;

  explicit Task(Batcher::Request given);

  // Returns an error if the request has been cancelled, or has passed its deadline.
  absl::Status CheckWanted(Clock::time_point now) const;
  RunOptions Limits() const;
  Clock::time_point first_arrival() const { return request.arrival.value_or(arrival); }

  Batcher::Request request;
  Batcher::Callback on_done;
  const Clock::time_point arrival = Clock::now();
  Clock::time_point deadline = Clock::time_point::max();
  std::optional<std::stop_callback<std::function<void()>>> on_stop;

  TensorRefs inputs;
  int64_t to_convert = 0;  // Converting its inputs will take so many bytes.
  MemoryBudget::Reservation converted;
  std::shared_ptr<const RequestPlan> plan;
  TensorMap answer;
  int64_t taken = 0;     // Its pieces so far have taken this many items of its batch.
  bool alone = false;    // It must not be joined, since a run that it shared has failed.
  bool starved = false;  // The budget had no room for its last turn.
  std::optional<int64_t> workspace;     // A turn that was starved needed this many bytes.
  std::shared_ptr<const void> waiting;  // See MemoryBudget::NoteWaiting.
  std::optional<absl::Status> result;

  double due = 0;  // See Dispatcher::clock_.
  Clock::duration run_time{};
};

using Tasks = std::list<Task>;

// Any thread may use it.
class Runner {
 public:
  Runner(Session session, const BatcherOptions& options);

  const Session& session() const { return session_; }
  Engine& engine() const { return *session_.engine_; }
  int64_t max_rows() const { return planner_.max_rows(); }

  // Checks a new task, and gives it its plan or else its result.
  void Admit(Task& task) noexcept;

  // Runs several tasks together, or one task or its next piece. A task that gets no result needs
  // another turn. Returns whether there was a run.
  bool Run(Tasks& tasks) noexcept;

 private:
  using Reservation = MemoryBudget::Reservation;

  absl::Status Plan(Task& task);
  absl::Status RunAlone(Tasks& tasks);
  absl::Status RunInStages(Tasks& tasks);
  absl::Status RunStacked(Tasks& tasks);
  absl::Status CheckFits(const Task& task, int64_t workspace) const;
  // States may last for many requests, so a new one must leave half of the budget to their runs,
  // unless it is the only one.
  bool HasRoomForStates(int count, int64_t workspace) const;
  // Returns whether a task that has a state needs more than that half. It must not wait for the
  // other states to end, since they may all be waiting for the same.
  bool WaitsForOtherStates(const Task& task, int64_t workspace) const;
  // Returns a reservation for each size, or nothing if the tasks must wait for memory.
  std::optional<std::vector<Reservation>> Reserve(Tasks& tasks, std::span<const int64_t> sizes);
  // Converts the tasks' inputs, allocates the answers and states that they lack, and returns the
  // workspace's reservation. If the budget has no room for all of that, it returns nothing, and
  // holds none of it.
  absl::StatusOr<std::optional<Reservation>> Supply(Tasks& tasks, int64_t workspace);

  const Session session_;
  const std::optional<MemoryBudget> budget_;
  // Each state that was made here holds a copy of this, so its use count tells their number.
  const std::shared_ptr<bool> states_ = std::make_shared<bool>();
  Planner planner_;
};

}  // namespace plait::internal
