#include "plait/graph/batch/dispatcher.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

constexpr int kLongRunsThread = -1;  // The pool's other dedicated threads have the numbers of GPUs.
constexpr std::chrono::milliseconds kRetryInterval(10);

// This is set on the threads that call back, for which a dispatcher's destructor would wait.
thread_local bool calls_back = false;

// Only the message tells this error from a GPU's passing ones.
bool IsDeviceLost(const absl::Status& status) {
  return absl::IsUnavailable(status) &&
         status.message().find("the GPU is lost") != std::string_view::npos;
}

// A CPU spends most of a run with fewer rows than this on reading the weights. A GPU is not busy
// until the run is full.
double ThinLoad(const Runner& runner) {
  constexpr double kThinRows = 32;
  const bool on_gpus = !runner.engine().target().topology.Gpus().empty();
  return on_gpus ? 1 : kThinRows / static_cast<double>(runner.max_rows());
}

int MaxTurns(const Session& session, const BatcherOptions& options) {
  if (session.updates()) return 1;
  return options.max_running > 0 ? options.max_running : std::numeric_limits<int>::max();
}

}  // namespace

Dispatcher::Dispatcher(Session session, const BatcherOptions& options)
    : runner_(std::move(session), options),
      thin_load_(ThinLoad(runner_)),
      max_turns_(MaxTurns(runner_.session(), options)),
      max_waiting_(options.max_waiting),
      lanes_{Lane(*this, runner_.engine().threads().Dedicated(kLongRunsThread), true),
             Lane(*this, runner_.engine().threads(), false)} {
  runner_.engine().threads().StandInForCallers();
  watcher_ = std::thread(&Dispatcher::Watch, this);
}

Dispatcher::~Dispatcher() {
  {
    const Lock lock(mutex_);
    closed_ = true;
    for (Lane& lane : lanes_) turns_ -= lane.pool.Withdraw(lane);
    SetAlarm({});
  }
  watcher_.join();
}

void Dispatcher::Release(Dispatcher* dispatcher) noexcept {
  if (dispatcher->runner_.engine().inherited()) return;
  CatchExceptions([&] {
    if (calls_back) {
      std::thread([dispatcher] { delete dispatcher; }).detach();
    } else {
      delete dispatcher;
    }
    return absl::OkStatus();
  }).IgnoreError();
}

BatcherStats Dispatcher::stats() const {
  const Lock lock(mutex_);
  BatcherStats stats = stats_;
  stats.waiting = waiting();
  return stats;
}

void Dispatcher::Submit(Batcher::Request request, Batcher::Callback on_done) {
  Tasks tasks;
  const absl::Status made = CatchExceptions([&] {
    tasks.emplace_back(std::move(request));
    return absl::OkStatus();
  });
  if (!made.ok()) return on_done(made);
  Task& task = tasks.front();
  task.on_done = std::move(on_done);
  task.on_stop.emplace(task.request.stop, [this] {
    const Lock lock(mutex_);
    SetAlarm({});
  });
  Lock lock(mutex_);
  if (closed_ || waiting() >= max_waiting_) {
    task.result =
        absl::UnavailableError(closed_ ? "the batcher is being destroyed"
                                       : absl::StrCat("the queue is full, with ", waiting(),
                                                      " requests; try again later"));
    return Settle(tasks, lock);
  }
  SetAlarmFor(task);
  arrived_.splice(arrived_.end(), tasks);
  PostTurns();
}

void Dispatcher::PostTurns() {
  for (Lane& lane : lanes_) {
    if (closed_ || lane.posted || turns_ >= max_turns_ || (lane.is_long && lane.running > 0) ||
        ((lane.is_long || arrived_.empty()) && Choose(lane).tasks.empty())) {
      continue;
    }
    lane.posted = true;
    ++turns_;
    lane.pool.Post(lane, this);
  }
}

void Dispatcher::TakeTurn(Lane& lane) {
  calls_back = true;
  Lock lock(mutex_);
  lane.posted = false;
  ++lane.running;
  if (!lane.is_long) AdmitArrivals(lock);
  if (const Choice choice = Choose(lane); !choice.tasks.empty() && !closed_) {
    RunChoice(choice, lock);
  }
  --lane.running;
  --turns_;
  PostTurns();
  if (closed_) SetAlarm({});
}

// A flood of new shapes must not keep the tasks that are ready from running, so planning stops
// after a while, once there are enough to share a run.
void Dispatcher::AdmitArrivals(Lock& lock) {
  constexpr std::chrono::milliseconds kMostTime(50);
  constexpr int kEnough = 16;
  const auto end = Clock::now() + kMostTime;
  for (int count = 0; !arrived_.empty() && (count < kEnough || Clock::now() < end); ++count) {
    Tasks one;
    one.splice(one.end(), arrived_, arrived_.begin());
    ++being_planned_;
    lock.unlock();
    runner_.Admit(one.front());
    lock.lock();
    --being_planned_;
    Settle(one, lock);
  }
}

// While one thin run of a group has the device, another would only read the weights again beside
// it, so its tasks gather until that one ends.
Dispatcher::Choice Dispatcher::Choose(const Lane& lane) {
  std::vector<const Group*> gathering;
  for (auto first = ready_.begin(); first != ready_.end(); ++first) {
    const RequestPlan& plan = *first->plan;
    const Group* group = plan.group.get();
    if (plan.is_long != lane.is_long) continue;
    Choice choice{{first}, plan.rows, plan.load};
    if (group == nullptr || first->alone) return choice;
    if (std::ranges::count(gathering, group) > 0) continue;
    for (auto next = std::next(first); next != ready_.end(); ++next) {
      const RequestPlan& other = *next->plan;
      if (other.group != plan.group || next->alone) continue;
      if (choice.rows + other.rows > runner_.max_rows() || choice.load + other.load > 1) {
        return choice;
      }
      choice.tasks.push_back(next);
      choice.rows += other.rows;
      choice.load += other.load;
    }
    if (choice.load < thin_load_) choice.thin = group;
    if (std::ranges::count(thin_runs_, choice.thin) == 0) return choice;
    gathering.push_back(group);
  }
  return {};
}

void Dispatcher::RunChoice(const Choice& choice, Lock& lock) {
  clock_ += choice.load / static_cast<double>(ready_.size());
  Tasks tasks;
  for (const auto task : choice.tasks) tasks.splice(tasks.end(), ready_, task);
  const int count = Count(tasks);
  stats_.running += count;
  if (choice.thin != nullptr) thin_runs_.push_back(choice.thin);
  PostTurns();

  lock.unlock();
  const auto start = Clock::now();
  const bool ran = runner_.Run(tasks);
  const auto took = Clock::now() - start;
  lock.lock();

  for (Task& task : tasks) task.run_time += took;
  stats_.running -= count;
  if (ran) {
    ++stats_.runs;
    stats_.rows += choice.rows;
    stats_.joined += count > 1 ? count : 0;
  }
  // The requests that these answers bring about can still gather for the next run.
  Settle(tasks, lock);
  std::erase(thin_runs_, choice.thin);
}

void Dispatcher::Settle(Tasks& tasks, Lock& lock) {
  const auto now = Clock::now();
  for (auto next = tasks.begin(); next != tasks.end();) {
    const auto task = next++;
    const absl::Status status = task->result.value_or(absl::OkStatus());
    if (!task->result || absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) {
      if (absl::Status wanted = task->CheckWanted(now); !wanted.ok()) task->result = wanted;
    }
    if (task->result) {
      ++stats_.requests;
      stats_.failures += task->result->ok() ? 0 : 1;
      stats_.run_time += task->run_time;
      stats_.queue_time += now - task->arrival - task->run_time;
      stats_.device_lost = stats_.device_lost || IsDeviceLost(status);
      continue;
    }
    SetAlarmFor(*task);
    if (std::exchange(task->starved, false)) {
      SetAlarm(now + kRetryInterval);
      starved_.splice(starved_.end(), tasks, task);
      continue;
    }
    // Updates keep their order.
    task->due = clock_ + (task->plan->key.updates ? 0 : task->plan->load);
    auto place = ready_.end();
    while (place != ready_.begin() && std::prev(place)->due > task->due) --place;
    ready_.splice(place, tasks, task);
  }
  if (tasks.empty()) return;

  lock.unlock();
  while (!tasks.empty()) {
    // The task goes first, so that its caller finds its inputs released and its state unshared.
    Task& task = tasks.front();
    const Batcher::Callback on_done = std::move(task.on_done);
    absl::StatusOr<TensorMap> answer = std::move(task.answer);
    if (task.result && !task.result->ok()) answer = *task.result;
    tasks.pop_front();
    on_done(std::move(answer));
  }
  lock.lock();
}

void Dispatcher::SetAlarm(Clock::time_point time) {
  if (time >= alarm_) return;
  alarm_ = time;
  alarm_changed_.notify_one();
}

void Dispatcher::SetAlarmFor(const Task& task) {
  SetAlarm(task.request.stop.stop_requested() ? Clock::time_point() : task.deadline);
}

void Dispatcher::Watch() {
  calls_back = true;
  Lock lock(mutex_);
  while (!closed_ || turns_ > 0 || waiting() > 0) {
    const auto now = Clock::now();
    if (now < alarm_) {
      alarm_changed_.wait_until(lock, std::min(alarm_, now + std::chrono::hours(24)));
      continue;
    }
    alarm_ = Clock::time_point::max();
    Tasks woken;
    woken.splice(woken.end(), starved_);
    for (Tasks* queue : {&arrived_, &ready_}) {
      for (auto next = queue->begin(); next != queue->end();) {
        const auto task = next++;
        if (closed_ || !task->CheckWanted(now).ok()) {
          woken.splice(woken.end(), *queue, task);
        } else {
          SetAlarmFor(*task);
        }
      }
    }
    for (Task& task : woken) {
      if (closed_) task.result = absl::CancelledError("the batcher was destroyed");
    }
    Settle(woken, lock);
    PostTurns();
  }
}

}  // namespace plait::internal
