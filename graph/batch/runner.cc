#include "plait/graph/batch/runner.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "plait/graph/batch/joined_run.h"
#include "plait/graph/session/binding.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Returns a pointer to the same memory, which keeps `held` for as long as it lives.
template <class Held, class T>
std::shared_ptr<T> Holding(Held held, std::shared_ptr<T> memory) {
  T* const address = memory.get();
  using Both = std::pair<Held, std::shared_ptr<T>>;
  return {std::make_shared<Both>(std::move(held), std::move(memory)), address};
}

Layout LayoutOf(const TensorType& type) { return Layout::Dense(type.dtype, type.shape); }

int64_t AnswerBytes(const RequestPlan& plan) {
  int64_t bytes = 0;
  for (const RequestPlan::Output& output : plan.outputs) {
    bytes = std::min(bytes, int64_t{1} << 61) + LayoutOf(output).bytes();
  }
  return bytes;
}

// Returns the size of the copies that `Convert` makes. It checks an integer by two more, of 64
// bits.
int64_t CopyBytes(const Session& session, const TensorMap& inputs, bool with_checks) {
  int64_t bytes = 0;
  for (const Declaration& input : session.inputs()) {
    const Tensor& fed = inputs.at(input.name);
    if (fed.dtype() == input.dtype && fed.dense()) continue;
    const bool checked = with_checks && fed.dtype() != input.dtype && !IsFloat(fed.dtype());
    bytes = std::min(bytes, int64_t{1} << 56) +
            std::min(fed.size(), int64_t{1} << 52) * (SizeOf(input.dtype) + (checked ? 16 : 0));
  }
  return bytes;
}

// Returns the part of a plan's whole output that belongs to some items of its batch.
absl::StatusOr<Tensor> ItemsOf(const Tensor& whole, const RequestPlan& plan,
                               const RequestPlan::Output& output, int64_t begin, int64_t end) {
  if (!output.axis) return whole;
  const int64_t each = output.shape[*output.axis] / plan.batch.size;
  return whole.Slice(*output.axis, begin * each, end * each);
}

// Returns the tasks' tensors for one input, joined along their first axis.
absl::StatusOr<Tensor> Stack(const Tasks& tasks, const std::string& input, int64_t items) {
  const Tensor& first = tasks.front().inputs.at(input).tensors()[0];
  Shape shape = first.shape();
  shape[0] = items;
  ABSL_ASSIGN_OR_RETURN(Tensor all, Tensor::Allocate(first.dtype(), std::move(shape)));
  for (std::byte* next = all.data(); const Task& task : tasks) {
    const Tensor& own = task.inputs.at(input).tensors()[0];
    next = std::copy_n(own.data(), own.layout().bytes(), next);
  }
  return all;
}

// Returns the limits of a run that the tasks share, which lasts while any of them may want it.
RunOptions LimitsOfAll(const Tasks& tasks) {
  return {.timeout = std::ranges::max_element(tasks, {}, &Task::deadline)->Limits().timeout};
}

// Returns the host memory that a run borrows from its session.
int64_t WorkspaceOnHost(const Compiled& compiled) {
  const Plan& plan = compiled.executable->plan();
  int64_t bytes = 0;
  for (int position = 0; position < plan.topology.size(); ++position) {
    if (plan.topology.OnGpu(position)) continue;
    bytes += plan.arena_bytes[position];
    for (const auto* ports : {&compiled.ports.inputs, &compiled.ports.outputs}) {
      for (const Port& port : *ports) {
        if (port.host && !port.host->pieces[position].offset) {
          bytes += port.host->pieces[position].bytes;
        }
      }
    }
  }
  return bytes;
}

}  // namespace

Task::Task(Batcher::Request given) : request(std::move(given)) {
  constexpr std::chrono::duration<double> kForEver(1e9);
  if (request.timeout && *request.timeout < kForEver) {
    deadline = arrival + std::chrono::ceil<Clock::duration>(std::max(*request.timeout, -kForEver));
  }
}

absl::Status Task::CheckWanted(Clock::time_point now) const {
  if (request.stop.stop_requested()) return absl::CancelledError("the request was cancelled");
  if (!request.timeout || now < deadline) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("the request passed its timeout of ", request.timeout->count(), " s"));
}

RunOptions Task::Limits() const {
  RunOptions options{.stop = request.stop};
  if (request.timeout) options.timeout = deadline - Clock::now();
  return options;
}

Runner::Runner(Session session, const BatcherOptions& options)
    : session_(std::move(session)), budget_(options.budget), planner_(engine(), options.max_rows) {}

void Runner::Admit(Task& task) noexcept {
  const absl::Status status = CatchExceptions([&] { return Plan(task); });
  if (!status.ok()) task.result = status;
}

absl::Status Runner::Plan(Task& task) {
  Batcher::Request& request = task.request;
  task.inputs = {request.inputs.begin(), request.inputs.end()};
  if (request.outputs.empty()) request.outputs = session_.outputs();
  TensorRefs outputs;
  for (const std::string& name : request.outputs) outputs[name];
  if (request.state == nullptr) request.state = std::make_shared<State>();
  ABSL_ASSIGN_OR_RETURN(DimSizes dims,
                        WithDimsOf(request.state->memory_.get(), engine(), request.dims));
  ABSL_ASSIGN_OR_RETURN(PlanKey key, PlanKeyFor(engine(), task.inputs, &outputs, std::move(dims)));
  key.updates = session_.updates();
  key.layouts.inputs.clear();  // They will be dense by the time of the run.
  task.to_convert = CopyBytes(session_, request.inputs, /*with_checks=*/true);
  ABSL_ASSIGN_OR_RETURN(task.plan, planner_.PlanFor(key));
  return CheckFits(task, 0);
}

absl::Status Runner::CheckFits(const Task& task, int64_t workspace) const {
  const int64_t bytes = workspace + task.to_convert + task.converted.bytes() +
                        task.plan->state_bytes + AnswerBytes(*task.plan);
  if (!budget_ || bytes <= budget_->largest()) {
    return engine().CheckMemory("the request needs at least", {{Device(), bytes}});
  }
  return PastLimit("the request needs at least ", FormatBytes(bytes),
                   ", but the memory budget allows one at most ", FormatBytes(budget_->largest()),
                   " (BatcherOptions::budget)");
}

bool Runner::HasRoomForStates(int count, int64_t workspace) const {
  const int64_t others = states_.use_count() - 1;
  return !budget_ || count == 0 || count + others == 1 ||
         budget_->used() - workspace <= budget_->limit() / 2;
}

bool Runner::WaitsForOtherStates(const Task& task, int64_t workspace) const {
  return budget_ && task.request.state->memory_ != nullptr && states_.use_count() > 2 &&
         workspace + AnswerBytes(*task.plan) > budget_->largest() - budget_->limit() / 2;
}

std::optional<std::vector<Runner::Reservation>> Runner::Reserve(Tasks& tasks,
                                                                std::span<const int64_t> sizes) {
  std::vector<Reservation> held(sizes.size());
  if (!budget_) return held;
  const int64_t total = std::reduce(sizes.begin(), sizes.end());
  for (const Task& task : tasks) {
    // One that already holds memory frees it only by going on.
    const bool begun = task.request.state->memory_ != nullptr || !task.answer.empty();
    if (!begun && budget_->MustYield(task.first_arrival(), total)) return std::nullopt;
  }
  Task& first = tasks.front();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (budget_->TryGrow(held[i], sizes[i])) continue;
    if (!first.waiting) first.waiting = budget_->NoteWaiting(first.first_arrival());
    return std::nullopt;
  }
  for (Task& task : tasks) task.waiting = nullptr;
  return held;
}

absl::StatusOr<std::optional<Runner::Reservation>> Runner::Supply(Tasks& tasks, int64_t workspace) {
  const auto lacks_state = [&](const Task& task) {
    return task.request.state->memory_ == nullptr && !session_.states().empty();
  };
  std::vector<int64_t> sizes;
  for (const Task& task : tasks) {
    if (task.to_convert > 0) sizes.push_back(task.to_convert);
    if (lacks_state(task)) sizes.push_back(task.plan->state_bytes);
    for (const RequestPlan::Output& output : task.plan->outputs) {
      if (!task.answer.contains(output.name)) sizes.push_back(LayoutOf(output).bytes());
    }
  }
  sizes.push_back(workspace);
  std::optional<std::vector<Reservation>> held = Reserve(tasks, sizes);
  const auto new_states = static_cast<int>(std::ranges::count_if(tasks, lacks_state));
  if (!held || !HasRoomForStates(new_states, held->back().bytes())) return std::nullopt;

  auto next = held->begin();
  for (Task& task : tasks) {
    ABSL_RETURN_IF_ERROR(Convert(engine().program(), task.inputs));
    if (std::exchange(task.to_convert, 0) > 0) {
      task.converted = std::move(*next++);
      task.converted.Shrink(CopyBytes(session_, task.request.inputs, /*with_checks=*/false));
    }
    if (lacks_state(task)) {
      ABSL_ASSIGN_OR_RETURN(auto state,
                            StateMemory::Allocate(session_.engine_, task.plan->key.sizes));
      task.request.state->memory_ =
          Holding(std::pair(std::move(*next++), states_), std::move(state));
    }
    for (const RequestPlan::Output& output : task.plan->outputs) {
      if (task.answer.contains(output.name)) continue;
      const Layout layout = LayoutOf(output);
      ABSL_ASSIGN_OR_RETURN(Memory memory, AllocateHost(layout.bytes()));
      task.answer[output.name] =
          Tensor::Share(Holding(std::move(*next++), std::move(memory)), layout);
    }
  }
  return std::move(held->back());
}

bool Runner::Run(Tasks& tasks) noexcept {
  if (tasks.size() == 1) {
    const absl::Status status = CatchExceptions([&] { return RunAlone(tasks); });
    if (!status.ok()) tasks.front().result = status;
    return !tasks.front().starved;
  }
  const Group* stack = tasks.front().plan->stack.get();
  const auto is_alike = [&](const Task& task) { return task.plan->stack.get() == stack; };
  const bool stacks = stack != nullptr && std::ranges::all_of(tasks, is_alike);
  if (CatchExceptions([&] { return stacks ? RunStacked(tasks) : RunInStages(tasks); }).ok()) {
    for (Task& task : tasks) {
      task.result = task.result.value_or(absl::OkStatus());
      task.result->Update(task.CheckWanted(Task::Clock::now()));
    }
    return true;
  }
  // Alone, each gets its own error, if it has any. Writing the same rows to a state again is safe.
  for (Task& task : tasks) {
    task.alone = true;
    task.answer.clear();
  }
  return false;
}

absl::Status Runner::RunAlone(Tasks& tasks) {
  Task& task = tasks.front();
  const RequestPlan& plan = *task.plan;
  PlanKey key = plan.key;
  int64_t end = plan.batch.size;
  if (plan.piece > 0) {
    end = std::min(task.taken + plan.piece, end);
    key.sizes[plan.batch.dim] = end - task.taken;
  }
  if (!task.workspace) {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Compiled> compiled, engine().CompileFor(key));
    task.workspace = WorkspaceOnHost(*compiled);
  }
  const int64_t workspace = *task.workspace;
  ABSL_RETURN_IF_ERROR(CheckFits(task, workspace));
  ABSL_ASSIGN_OR_RETURN(const std::optional<Reservation> held, Supply(tasks, workspace));
  task.starved = !held && !WaitsForOtherStates(task, workspace);
  if (task.starved) return absl::OkStatus();
  if (!held) {
    return absl::UnavailableError("other states leave no memory for this run; try again later");
  }
  task.workspace.reset();

  TensorRefs inputs = task.inputs;
  TensorRefs outputs(task.answer.begin(), task.answer.end());
  if (plan.piece > 0) {
    for (const std::string& name : plan.batch.inputs) {
      ABSL_ASSIGN_OR_RETURN(inputs[name], inputs[name].tensors()[0].Slice(0, task.taken, end));
    }
    for (const RequestPlan::Output& output : plan.outputs) {
      ABSL_ASSIGN_OR_RETURN(outputs[output.name],
                            ItemsOf(task.answer[output.name], plan, output, task.taken, end));
    }
  }
  ABSL_ASSIGN_OR_RETURN(BoundRun run,
                        session_.Bind(inputs, outputs, key.sizes, *task.request.state));
  ABSL_RETURN_IF_ERROR(run.Run(task.Limits()));
  task.taken = end;
  if (end == plan.batch.size) task.result = absl::OkStatus();
  return absl::OkStatus();
}

absl::Status Runner::RunInStages(Tasks& tasks) {
  const std::shared_ptr<const Group>& group = tasks.front().plan->group;
  std::vector<int64_t> rows(static_cast<size_t>(group->stages.joined) * engine().mesh().size());
  std::vector<std::shared_ptr<const RequestPlan>> plans;
  std::vector<JoinedRun::Member> members;
  std::map<int, std::vector<int64_t>> rows_by_place;  // The key is the number of places.
  for (const Task& task : tasks) {
    const int places = task.plan->batch.places;
    std::vector<int64_t>& loads = rows_by_place.try_emplace(places, places).first->second;
    const auto emptiest = std::ranges::min_element(loads);
    *emptiest += task.plan->rows;
    plans.push_back(planner_.Moved(task.plan, static_cast<int>(emptiest - loads.begin())));
    members.push_back({&plans.back()->own});
    for (int i = 0; i < Count(rows); ++i) rows[i] += plans.back()->own.pieces[i].rows;
  }
  ABSL_ASSIGN_OR_RETURN(const auto shared, planner_.PlansFor(group, rows));
  JoinedRun run(engine(), *shared, members);
  const MemoryUsage workspace = run.workspace();
  ABSL_RETURN_IF_ERROR(planner_.CheckMemory(workspace));
  ABSL_ASSIGN_OR_RETURN(const std::optional<Reservation> held,
                        Supply(tasks, workspace.at(Device())));
  if (!held) return PastLimit("the budget has no room for a joined run");

  for (auto member = members.begin(); const Task& task : tasks) {
    for (const Declaration& input : session_.inputs()) {
      member->inputs.push_back(task.inputs.at(input.name).tensors()[0].data());
    }
    for (const RequestPlan::Output& output : task.plan->outputs) {
      member->outputs.push_back(task.answer.at(output.name).data());
    }
    member->states = task.request.state->memory_.get();
    (member++)->options = task.Limits();
  }
  ABSL_RETURN_IF_ERROR(run.Run(LimitsOfAll(tasks)));
  for (auto member = members.begin(); Task& task : tasks) task.result = (member++)->status;
  return absl::OkStatus();
}

absl::Status Runner::RunStacked(Tasks& tasks) {
  PlanKey key = tasks.front().plan->key;
  const std::string& dim = tasks.front().plan->batch.dim;
  int64_t& items = key.sizes[dim] = 0;
  for (const Task& task : tasks) items += task.plan->batch.size;
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const RequestPlan> plan, planner_.PlanFor(key));
  const auto agrees = [&](const Task& task) { return task.plan->arithmetic == plan->arithmetic; };
  if (plan->batch.dim != dim || !std::ranges::all_of(tasks, agrees)) {
    if (tasks.front().plan->group != tasks.front().plan->stack) return RunInStages(tasks);
    return absl::FailedPreconditionError("a batch of this size is computed in another way");
  }
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Compiled> compiled, engine().CompileFor(key));
  int64_t workspace = WorkspaceOnHost(*compiled);
  for (const auto* ports : {&compiled->ports.inputs, &compiled->ports.outputs}) {
    for (const Port& port : *ports) {
      workspace += LayoutOf({port.dtype, port.distribution.shape()}).bytes();
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<Reservation> held, Supply(tasks, workspace));
  if (!held) return PastLimit("the budget has no room for a joined run");

  TensorRefs inputs;
  for (const std::string& name : plan->batch.inputs) {
    ABSL_ASSIGN_OR_RETURN(inputs[name], Stack(tasks, name, items));
  }
  TensorRefs outputs;
  for (const RequestPlan::Output& output : plan->outputs) outputs[output.name];
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session_.Bind(inputs, outputs, key.sizes));
  ABSL_RETURN_IF_ERROR(run.Run(LimitsOfAll(tasks)));
  ABSL_ASSIGN_OR_RETURN(const TensorMap all, run.Outputs());
  for (int64_t end = 0; Task& task : tasks) {
    const int64_t begin = std::exchange(end, end + task.plan->batch.size);
    for (const RequestPlan::Output& output : plan->outputs) {
      ABSL_ASSIGN_OR_RETURN(const Tensor own,
                            ItemsOf(all.at(output.name), *plan, output, begin, end));
      CopyElements(own, task.answer.at(output.name));
    }
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
