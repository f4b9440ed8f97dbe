// Runs a binding: at once, on a worker, or on the caller's streams.
#include <algorithm>

#include <absl/cleanup/cleanup.h>

#include "plait/graph/schedule/update_check.h"
#include "plait/graph/session/binding.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Returns new memory for this process's pieces of a param. Equal pieces on one device share it.
absl::StatusOr<DevicePieces> AllocatePieces(const Port& param, const Engine& engine) {
  const Topology& topology = engine.target().topology;
  DevicePieces pieces(topology.size());
  std::map<std::pair<Device, Box>, Memory> blocks;
  for (int position = 0; position < topology.size(); ++position) {
    if (!param.distribution.Includes(position) || !topology.IsLocal(position)) continue;
    const Device device = topology.devices[position];
    const Box box = param.distribution.BoxAt(engine.mesh(), position);
    const int64_t bytes = ElementCount(box.shape) * SizeOf(param.dtype);
    Memory& block = blocks[{device, box}];
    if (block == nullptr && bytes > 0) {
      ABSL_ASSIGN_OR_RETURN(
          block, Annotate(param.name + " (update)", engine.comp_nodes().Allocate(device, bytes)));
    }
    pieces[position] = block;
  }
  return pieces;
}

}  // namespace

absl::Status Binding::FollowCaller(const RunOptions& options) {
  return context_->Follow(slots_.callers_gpus, options.streams, options);
}

absl::Status Binding::RunNow(const RunOptions& options, Time start, absl::Status readiness) {
  Coordinator& coordinator = engine_->coordinator();
  const auto lock = coordinator.Lock();
  coordinator.SetDeadline(options, start);
  const absl::Cleanup clear_deadline = [&] { coordinator.SetDeadline({}, {}); };
  if (coordinator.last_compared() != fingerprint_) {
    ABSL_RETURN_IF_ERROR(CompareRuns(absl::OkStatus()));
  }
  for (const HostTensor& feed : slots_.feeds) {
    if (readiness.ok()) readiness = feed.Copy(*context_, options, start);
  }
  if (!engine_->program().updates.empty()) {
    return RunOnCurrentParams(options, start, std::move(readiness));
  }
  LossScale initial;
  ABSL_RETURN_IF_ERROR(RunPlan(options, start, std::move(readiness), initial));
  return Fetch(options, start);
}

absl::Status Binding::RunPlan(const RunOptions& options, Time start, absl::Status readiness,
                              LossScale& loss_scale) {
  const auto run = [&](Scaling scaling) {
    if (readiness.ok()) readiness = FeedScaling(scaling, options, start);
    const absl::Status status = context_->Run(slots_.frame, {options, start, readiness});
    return status.message().ends_with(kStepRefused) ? absl::AbortedError(status.message()) : status;
  };
  // Every process gets the same status from a run, so all make the same search.
  return slots_.scaling ? loss_scale.Search(key_.updates, run) : run({});
}

absl::Status Binding::FeedScaling(Scaling scaling, const RunOptions& options, Time start) {
  if (!slots_.scaling) return absl::OkStatus();
  Scaling& fed = *slots_.scaling->whole().data<Scaling>();
  if (std::exchange(fed, scaling) == scaling) return absl::OkStatus();
  absl::Status status = slots_.scaling->Copy(*context_, options, start);
  if (!status.ok()) fed.scale = 0;
  return status;
}

absl::Status Binding::Fetch(const RunOptions& options, Time start) {
  for (const HostTensor& fetch : slots_.fetches) {
    ABSL_RETURN_IF_ERROR(fetch.Copy(*context_, options, start));
  }
  return absl::OkStatus();
}

absl::Status Binding::RunOnCurrentParams(const RunOptions& options, Time start,
                                         absl::Status readiness) {
  const std::vector<Program::Update>& updates = engine_->program().updates;
  const Ports& ports = compiled_->ports;
  const auto allocate = [&](ParamStore::Params params) -> absl::StatusOr<ParamStore::Params> {
    for (int i = 0; i < Count(updates); ++i) {
      ABSL_ASSIGN_OR_RETURN(params[updates[i].param], AllocatePieces(ports.updates[i], *engine_));
    }
    return params;
  };
  ParamStore::Transaction transaction(engine_->params());
  if (key_.updates) readiness.Update(transaction.Begin(options, start, allocate));
  // A process that has no room for the updates could not receive them, even to drain.
  ABSL_RETURN_IF_ERROR(engine_->coordinator().Agree("beginning a step", readiness));
  // A run without updates starts from the initial scale, whatever other runs have done.
  LossScale loss_scale;
  {
    const ParamStore::Snapshot snapshot(engine_->params());
    if (key_.updates) loss_scale = snapshot.loss_scale();
    for (int i = 0; i < Count(updates); ++i) {
      BindPieces(ports.params[updates[i].param], snapshot.params()[updates[i].param]);
      if (key_.updates) BindPieces(ports.updates[i], transaction.next()[updates[i].param]);
    }
    const absl::Status status = RunPlan(options, start, absl::OkStatus(), loss_scale);
    if (engine_->coordinator().abandoned_messages() && key_.updates) {
      LeakOnPurpose(std::make_shared<ParamStore::Params>(transaction.next()));
    }
    ABSL_RETURN_IF_ERROR(status);
  }
  ABSL_RETURN_IF_ERROR(Fetch(options, start));
  if (updates_ == Updates::kApplied) transaction.Commit(loss_scale);
  return absl::OkStatus();
}

absl::Status Binding::Run(const RunOptions& options) {
  ABSL_RETURN_IF_ERROR(MakeIdle(options));
  const Time start = RunStatus::Clock::now();
  return result_.emplace(RunNow(options, start, FollowCaller(options)));
}

absl::Status Binding::Start(RunOptions options, std::function<void(const absl::Status&)> on_done) {
  if (engine_->coordinator().size() > 1) {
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
  if (std::ranges::count(topology.devices, Device()) > 0 || !slots_.feeds.empty() ||
      !slots_.fetches.empty()) {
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
  // The host does not wait for this run, so it could not repeat one that overflowed.
  ABSL_RETURN_IF_ERROR(FeedScaling({}, {}, {}));
  ABSL_RETURN_IF_ERROR(context_->Follow({}, streams, {}));
  result_ = context_->Run(slots_.frame, {.options = {}, .callers = streams});
  state_ = result_->ok() ? State::kEnqueued : State::kIdle;
  return *result_;
}

absl::Status Binding::MakeIdle(const RunOptions& options) {
  const State state = std::exchange(state_, State::kIdle);
  if (state == State::kEnqueued) return result_.emplace(context_->Finish(options));
  if (state == State::kStarted) {
    // No job belongs to this group, so the caller only waits.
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
