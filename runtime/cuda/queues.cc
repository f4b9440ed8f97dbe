#include "plait/runtime/cuda/queues.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/runtime/cuda/memory.h"
#include "plait/runtime/executable.h"
#include "plait/runtime/outcome.h"
#include "plait/runtime/status.h"
#include "plait/runtime/transport.h"

namespace plait::internal::cuda {
namespace {

constexpr std::string_view kStarting = "cannot start a run";
constexpr std::string_view kFinishing = "finish the queued work";

}  // namespace

absl::StatusOr<std::unique_ptr<Queues>> Queues::Create(const Topology& topology, Capture capture,
                                                       GpuTransport* transport) {
  auto self = std::make_unique<Queues>();
  self->transport_ = transport;
  self->rank_streams_.resize(topology.Gpus().size());
  const bool one_device =
      topology.processes == 1 &&
      std::ranges::count(topology.devices, topology.devices[0]) == topology.size();
  self->capture_ = one_device ? capture : Capture::kNever;
  self->lanes_.resize(topology.queues());
  for (int queue = 0; queue < topology.queues(); ++queue) {
    const Device device = topology.DeviceOfQueue(queue);
    const bool copies = queue >= topology.size();
    const bool local = topology.IsLocal(queue % topology.size());
    if (!device.is_gpu() || !local || (copies && topology.size() == 1)) continue;
    Lane& lane = self->lanes_[queue] = {device.gpu, device.name()};
    ABSL_ASSIGN_OR_RETURN(lane.stream, Within(lane.name, NewStream(lane.gpu, /*urgent=*/copies)));
    ABSL_ASSIGN_OR_RETURN(lane.fence, NewEvent(lane.gpu));
    ABSL_ASSIGN_OR_RETURN(lane.milestone, NewEvent(lane.gpu));
    self->streamed_.push_back(queue);
  }
  return self;
}

absl::Status Queues::Load(const Executable& executable) {
  ABSL_RETURN_IF_ERROR(Within(kStarting, Settle()));
  executable_ = &executable;
  for (const int queue : streamed_) {
    Lane& lane = lanes_[queue];
    while (Count(lane.records) < executable.records(queue)) {
      ABSL_ASSIGN_OR_RETURN(Owned<cudaEvent_t> event, NewEvent(lane.gpu));
      lane.records.push_back(std::move(event));
    }
  }
  if (const int checks = Count(executable.checks()); checks > complaint_room_) {
    ABSL_ASSIGN_OR_RETURN(
        complaints_, AllocatePinned(lanes_[streamed_[0]].gpu, checks * int64_t{sizeof(Complaint)}));
    complaint_room_ = checks;
    replays_ = {};  // Their graphs have the old address.
  }
  replays_.Select(executable.id(), executable.plan().slots);
  return absl::OkStatus();
}

// Work that a run left behind uses this context's memory, so the next must wait for it.
absl::Status Queues::Settle() {
  if (abandoned_ && !Poll([&] { return BusyGpus().empty(); }, std::chrono::seconds(2))) {
    return absl::UnavailableError(
        absl::StrCat("the work of a run that was given up still occupies ", BusyGpus()));
  }
  abandoned_ = false;
  return absl::OkStatus();
}

std::unique_lock<std::mutex> Queues::TakeTurn() {
  std::unique_lock turn(GpuTransport::Turn(), std::defer_lock);
  if (transport_ != nullptr) {
    Poll([&] { return turn.try_lock() || outcome_->Stopped("waiting for NCCL"); });
  }
  return turn;
}

void Queues::Run(const Request& request, Outcome& outcome, absl::FunctionRef<void()> feed) {
  outcome_ = &outcome;
  if (const absl::Status settled = Settle(); !settled.ok()) return outcome.Fail(kStarting, settled);
  const std::unique_lock turn = TakeTurn();
  if (turn && !transport_->connected()) {
    // That takes seconds, so with a short timeout no run would ever get past it.
    if (const absl::Status status = transport_->Connect(); !status.ok()) {
      outcome.Fail(kStarting, status);
    }
    outcome.RestartClock();
  }
  for (int i = 0; i < Count(executable_->checks()) && !unfinished_; ++i) {
    complaint(i)->raised = false;
  }

  const bool for_callers = !request.callers.empty();
  if (for_callers) FollowCallers(request.callers);
  if (!outcome.Stopped(kStarting)) {
    if (request.may_replay && capture_ != Capture::kNever) {
      FeedOrReplay(request.slots, feed);
    } else {
      feed();
    }
  }
  if (for_callers) LeadCallers(request.callers);
  // Messages must not outlast the turn: the next run might abort them, or deadlock with them.
  unfinished_ = for_callers && transport_ == nullptr && !outcome.Stopped(kStarting);
  if (!unfinished_) Conclude(turn.owns_lock());
}

// The first queue stands between the callers' streams and the others, at both ends of a run. So a
// run also comes after the one before it, whichever streams that had.
void Queues::FollowCallers(std::span<const GpuStream> callers) {
  for (const GpuStream& caller : callers) {
    const Lane& lane = *std::ranges::find(lanes_, caller.gpu, &Lane::gpu);
    const DeviceGuard guard(caller.gpu);
    const cudaError_t error =
        cudaEventRecord(lane.fence.get(), static_cast<cudaStream_t>(caller.handle));
    if (Report(error, lane.name, "follow the caller's stream")) Follow(0, lane.fence);
  }
  Order(0, streamed_);
}

void Queues::LeadCallers(std::span<const GpuStream> callers) {
  for (const int queue : streamed_) Order(queue, std::array{0});
  if (!Mark(0, lanes_[0].fence)) return;
  for (const GpuStream& caller : callers) {
    const DeviceGuard guard(caller.gpu);
    Report(cudaStreamWaitEvent(static_cast<cudaStream_t>(caller.handle), lanes_[0].fence.get(), 0),
           lanes_[0].name, "have the caller's stream wait");
  }
}

void Queues::FeedOrReplay(std::span<std::byte* const> slots, absl::FunctionRef<void()> feed) {
  Replays::Entry& replay = replays_.For(slots);
  const bool optional = capture_ == Capture::kWhenWarm;
  if (optional && (!std::exchange(replay.warm, true) || replay.refused)) return feed();

  const Lane& origin = lanes_[0];
  const DeviceGuard guard(origin.gpu);
  if (replay.graph == nullptr) replay.graph = CaptureAll(feed);
  if (replay.graph != nullptr) {
    Report(cudaGraphLaunch(replay.graph.get(), origin.stream.get()), origin.name, "launch a graph");
  } else if (optional && !outcome_->Interrupted()) {
    // Nothing has run, and a failure that was not the capture's own will come again.
    replay.refused = true;
    outcome_->Forgive();
    feed();
  }
}

Owned<cudaGraphExec_t> Queues::CaptureAll(absl::FunctionRef<void()> feed) {
  const Lane& origin = lanes_[0];
  capturing_ = true;
  absl::StatusOr<Owned<cudaGraphExec_t>> graph = CaptureGraph(origin.stream, [&] {
    if (!Order(0, streamed_)) return;
    feed();
    for (const int queue : streamed_) Order(queue, std::array{0});
  });
  capturing_ = false;
  if (!graph.ok()) outcome_->Fail(origin.name, graph.status());
  // After a failure, steps are missing from it.
  return outcome_->Stopped(origin.name) ? nullptr : *std::move(graph);
}

void Queues::Finish(Outcome& outcome) {
  outcome_ = &outcome;
  unfinished_ = false;
  Conclude(TakeTurn().owns_lock());
}

void Queues::Conclude(bool has_turn) {
  abandoned_ = !std::ranges::all_of(streamed_, [&](int queue) {
    return Await([&] { return Query(lanes_[queue].stream); }, lanes_[queue].name);
  });
  if (abandoned_) {
    if (has_turn) transport_->Abort();
    for (const int queue : streamed_) Abandon(lanes_[queue].stream);
    return;
  }
  for (int i = 0; const DataCheck& check : executable_->checks()) {
    const Complaint& made = *complaint(i++);
    if (made.raised) outcome_->Fail(check.label, BadInput(check.explain(made.value)));
  }
}

// After a failure no more work is queued, so events have nothing left to order.
void Queues::Record(int queue, int count) {
  const Lane& lane = lanes_[queue];
  if (!outcome_->Stopped(lane.name)) Mark(queue, lane.records[count - 1]);
}

void Queues::Wait(int queue, int peer, int count) {
  const Owned<cudaEvent_t>& event = lanes_[peer].records[count - 1];
  if (outcome_->Stopped(lanes_[peer].name)) return;
  if (lanes_[queue].stream != nullptr) {
    Follow(queue, event);
  } else {
    Await([&] { return Query(event); }, lanes_[peer].name);
  }
}

void Queues::Drain(int queue, std::string_view label) {
  Await([&] { return Query(lanes_[queue].stream); }, label);
}

bool Queues::Order(int first, std::span<const int> then) {
  const Owned<cudaEvent_t>& fence = lanes_[first].fence;
  bool marked = false;
  return std::ranges::all_of(then, [&](int queue) {
    return queue == first ||
           ((std::exchange(marked, true) || Mark(first, fence)) && Follow(queue, fence));
  });
}

bool Queues::Mark(int queue, const Owned<cudaEvent_t>& event) {
  const DeviceGuard guard(lanes_[queue].gpu);
  return Report(cudaEventRecord(event.get(), Next(queue)), lanes_[queue].name, "record an event");
}

bool Queues::Follow(int queue, const Owned<cudaEvent_t>& event) {
  const DeviceGuard guard(lanes_[queue].gpu);
  return Report(cudaStreamWaitEvent(Next(queue), event.get(), 0), lanes_[queue].name,
                "wait for an event");
}

// CUDA blocks a caller that gets about a thousand operations ahead of a stream, for as long as it
// takes. A run that has a deadline, or a transport to watch, stays closer than that.
cudaStream_t Queues::Next(int queue) {
  constexpr int kMilestoneSpacing = 128;
  Lane& lane = lanes_[queue];
  const bool watched = outcome_->interruptible() || transport_ != nullptr;
  if (watched && !capturing_ && ++lane.since_milestone == kMilestoneSpacing) {
    lane.since_milestone = 0;
    Await([&] { return Query(lane.milestone); }, lane.name);
    Mark(queue, lane.milestone);
  }
  return lane.stream.get();
}

bool Queues::Await(absl::FunctionRef<cudaError_t()> query, std::string_view where) {
  constexpr int kPollsPerCheckup = 64;
  cudaError_t state = cudaSuccess;
  absl::Status health;
  int polls = 0;
  Poll([&] {
    state = query();
    if (state != cudaErrorNotReady) return true;
    if (transport_ != nullptr && ++polls % kPollsPerCheckup == 0) health = Health();
    return !health.ok() || outcome_->Interrupted();
  });
  if (state != cudaErrorNotReady) {
    Report(state, where, kFinishing);
    return true;
  }
  // The queue that was asked may only be waiting for the one at fault.
  const std::string waiting = "waiting for " + BusyGpus();
  if (!health.ok()) outcome_->Fail(waiting, health);
  outcome_->Stopped(waiting);
  return false;
}

// A transport does not notice that a GPU has faulted, and its peers would wait for ever.
absl::Status Queues::Health() const {
  for (const int queue : streamed_) {
    const cudaError_t state = Query(lanes_[queue].stream);
    if (state != cudaSuccess && state != cudaErrorNotReady) {
      return Within(lanes_[queue].name, Check(state, kFinishing));
    }
  }
  return transport_->Health();
}

bool Queues::Report(cudaError_t error, std::string_view where, std::string_view action) {
  if (error != cudaSuccess) outcome_->Fail(where, Check(error, action));
  return error == cudaSuccess;
}

std::string Queues::BusyGpus() const {
  std::set<std::string_view> names;
  for (const int queue : streamed_) {
    const Lane& lane = lanes_[queue];
    if (Query(lane.stream) == cudaErrorNotReady) names.insert(lane.name);
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace plait::internal::cuda
