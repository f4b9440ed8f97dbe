// How a binding runs: at once, on a worker, or on the caller's streams.
#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include "plait/comm/process/process_group.h"
#include "plait/graph/schedule/update_check.h"
#include "plait/graph/session/binding.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status Binding::FollowCaller(const RunOptions& options) {
  return context_->Follow(callers_gpus_, options.streams, options);
}

absl::Status Binding::RunNow(const RunOptions& options, RunStatus::Clock::time_point start,
                             absl::Status readiness) {
  const auto turn = engine_->TakeTurn();
  ProcessGroup* group = engine_->comp_nodes().group.get();
  if (group != nullptr) group->BoundBy(options, start);
  const absl::Cleanup unbound = [group] {
    if (group != nullptr) group->BoundBy({}, {});
  };
  if (group != nullptr && group->agreed_run != identity_) {
    ABSL_RETURN_IF_ERROR(result_.emplace(Agree(absl::OkStatus())));
  }
  if (readiness.ok()) readiness = before_.Run();
  if (!engine_->program().updates.empty()) {
    return result_.emplace(RunOnCurrentParams(options, start, std::move(readiness)));
  }
  absl::Status status = context_->Run(options, start, readiness);
  if (status.ok()) status = after_.Run();
  return result_.emplace(std::move(status));
}

absl::Status Binding::RunOnCurrentParams(const RunOptions& options,
                                         RunStatus::Clock::time_point start,
                                         absl::Status readiness) {
  const std::vector<Program::Update>& updates = engine_->program().updates;
  const Ports& ports = compiled_->ports;
  const auto allocate = [&](ParamStore::Params params) -> absl::StatusOr<ParamStore::Params> {
    for (int i = 0; i < Count(updates); ++i) {
      ABSL_ASSIGN_OR_RETURN(
          params[updates[i].param],
          AllocatePieces(ports.updates[i], engine_->mesh(), engine_->comp_nodes()));
    }
    return params;
  };
  ParamStore::Transaction transaction(engine_->params());
  if (key_.updates) readiness.Update(transaction.Begin(options, start, allocate));
  // A process that has no room for the updates could not receive them, even to drain.
  ABSL_RETURN_IF_ERROR(engine_->Agree(Phase::kAgreeing, readiness));
  {
    const ParamStore::Snapshot snapshot(engine_->params());
    for (int i = 0; i < Count(updates); ++i) {
      BindSlots(ports.params[updates[i].param], snapshot.params()[updates[i].param]);
      if (key_.updates) BindSlots(ports.updates[i], transaction.next()[updates[i].param]);
    }
    const absl::Status status = context_->Run(options, start);
    if (stranded() && key_.updates) {
      LeakOnPurpose(std::make_shared<ParamStore::Params>(transaction.next()));
    }
    if (status.message().ends_with(kStepRefused)) return absl::AbortedError(status.message());
    ABSL_RETURN_IF_ERROR(status);
  }
  ABSL_RETURN_IF_ERROR(after_.Run());
  if (updates_ == Updates::kApplied) transaction.Commit();
  return absl::OkStatus();
}

bool Binding::stranded() const {
  const ProcessGroup* group = engine_->comp_nodes().group.get();
  return group != nullptr && group->abandoned_messages();
}

absl::Status Binding::Run(const RunOptions& options) {
  ABSL_RETURN_IF_ERROR(MakeIdle(options));
  const RunStatus::Clock::time_point start = RunStatus::Clock::now();
  return RunNow(options, start, FollowCaller(options));
}

absl::Status Binding::Start(RunOptions options, std::function<void(const absl::Status&)> on_done) {
  if (engine_->comp_nodes().group != nullptr) {
    return BadInput(
        "a run that spans processes cannot be started, since their workers could take "
        "runs in different orders; call Run");
  }
  ABSL_RETURN_IF_ERROR(MakeIdle(options));
  engine_->threads().StandInForCallers();
  started_at_ = RunStatus::Clock::now();
  started_ready_ = FollowCaller(options);
  started_with_ = std::move(options);
  on_done_ = std::move(on_done);
  state_ = State::kStarted;
  unfinished_ = 1;
  engine_->threads().Post(*this, this);
  return absl::OkStatus();
}

void Binding::Work() noexcept {
  result_ = CatchExceptions([&] { return RunNow(started_with_, started_at_, started_ready_); });
  if (on_done_) on_done_(*result_);
  engine_->threads().CountDown(unfinished_);
}

absl::Status Binding::Enqueue(std::span<const GpuStream> streams) {
  const Topology& topology = engine_->comp_nodes().topology;
  if (std::ranges::count(topology.devices, Device()) > 0 || !before_.empty() || !after_.empty()) {
    return BadInput(
        "a run on the caller's streams can have no comp node, and none of the caller's memory, on "
        "the host");
  }
  if (topology.processes > 1 || !engine_->program().updates.empty()) {
    return BadInput(
        "a run on the caller's streams cannot span processes, or be of a graph with updates");
  }
  if (streams.empty()) return BadInput("no stream is given");
  if (state_ == State::kStarted) ABSL_RETURN_IF_ERROR(MakeIdle({}));
  ABSL_RETURN_IF_ERROR(context_->Follow({}, streams, {}));
  result_ = context_->Run({}, {}, {}, streams);
  state_ = result_->ok() ? State::kEnqueued : State::kIdle;
  return *result_;
}

absl::Status Binding::MakeIdle(const RunOptions& options) {
  const State state = std::exchange(state_, State::kIdle);
  if (state == State::kEnqueued) return result_.emplace(context_->Finish(options));
  if (state == State::kStarted) {
    // No job is of this group, so the caller only waits.
    engine_->threads().WorkUntilZero(unfinished_, &unfinished_);
    on_done_ = nullptr;
  }
  return absl::OkStatus();
}

absl::Status Binding::Wait(const RunOptions& options) {
  ABSL_RETURN_IF_ERROR(MakeIdle(options));
  if (context_->abandoned()) context_->Finish(options).IgnoreError();
  return result_.value_or(absl::OkStatus());
}

}  // namespace plait::internal
