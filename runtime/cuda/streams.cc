#include "plait/runtime/cuda/streams.h"

#include <algorithm>
#include <utility>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/callers.h"
#include "plait/runtime/cuda/memory.h"

namespace plait::internal::cuda {
namespace {

constexpr std::string_view kStarting = "cannot start a run";

}  // namespace

CudaStreams::CudaStreams(Queues queues, const Topology& topology, Capture capture,
                         GpuTransport* transport)
    : queues_(std::move(queues)),
      transport_(transport),
      gpus_(topology.Gpus()),
      has_cpu_(std::ranges::count(topology.devices, Device()) > 0),
      capture_(capture),
      cache_(capture),
      rendezvous_(topology.size()) {}

absl::Status CudaStreams::Load(const Executable& executable) {
  ABSL_RETURN_IF_ERROR(Within(kStarting, Settle()));
  executable_ = &executable;
  for (const int queue : queues_.all()) {
    ABSL_RETURN_IF_ERROR(queues_.Reserve(queue, executable.records(queue)));
  }
  if (const int checks = Count(executable.checks()); checks > complaint_room_) {
    ABSL_ASSIGN_OR_RETURN(complaints_,
                          AllocatePinned(gpus_[0].gpu, checks * int64_t{sizeof(Complaint)}));
    complaint_room_ = checks;
    cache_.Clear();  // Its graphs have the old address.
  }
  cache_.Select(executable);
  return absl::OkStatus();
}

void CudaStreams::ReportTo(Outcome& outcome) {
  outcome_ = &outcome;
  queues_.ReportTo(outcome);
}

// Work that a run left behind uses this context's memory, so the next must wait for it.
absl::Status CudaStreams::Settle() {
  if (abandoned_ && !Poll([&] { return queues_.BusyGpus().empty(); }, std::chrono::seconds(2))) {
    return absl::UnavailableError(
        absl::StrCat("the work of a run that was given up still occupies ", queues_.BusyGpus()));
  }
  abandoned_ = false;
  return absl::OkStatus();
}

TransportTurn CudaStreams::TakeTurn() {
  return TransportTurn(transport_ != nullptr ? std::span(gpus_) : std::span<Device>(),
                       [&] { return outcome_->Stopped("waiting for NCCL"); });
}

void CudaStreams::Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
                         Outcome& outcome) {
  ReportTo(outcome);
  if (const absl::Status settled = Settle(); !settled.ok()) return outcome.Fail(kStarting, settled);
  FollowCallers(queues_, gpus, streams, outcome);
}

void CudaStreams::Run(const Request& request, Outcome& outcome, absl::FunctionRef<void()> feed) {
  ReportTo(outcome);
  if (const absl::Status settled = Settle(); !settled.ok()) return outcome.Fail(kStarting, settled);
  const TransportTurn turn = TakeTurn();
  if (turn.held() && !transport_->connected()) {
    // That takes seconds, so with a short timeout no run would ever get past it.
    if (const absl::Status status = transport_->Connect(); !status.ok()) {
      outcome.Fail(kStarting, status);
    }
    outcome.RestartClock();
  }
  for (int i = 0; i < Count(executable_->checks()) && !unfinished_; ++i) {
    complaint(i)->raised = false;
  }
  // A CPU fetches the caller's tensors from a GPU with no queue between, so only the host can wait.
  if (has_cpu_) queues_.Drain(queues_.all()[0], "waiting for the caller's streams");

  if (!outcome.Stopped(kStarting)) {
    graphs_ = request.may_replay ? cache_.Lookup(request.slots) : decltype(graphs_)();
    rendezvous_.Reset();
    feed();
  }
  if (turn.held() && outcome.failed() && !transport_->Health().ok()) transport_->Abort();
  const bool for_callers = !request.callers.empty();
  if (for_callers) LeadCallers(queues_, request.callers);
  // Messages must not outlast the turn: the next run might abort them, or deadlock with them.
  unfinished_ = for_callers && transport_ == nullptr && !outcome.Stopped(kStarting);
  if (!unfinished_) Conclude(turn);
}

bool CudaStreams::Replay(int segment, absl::FunctionRef<void(Outcome&)> feed) {
  const std::span<const int> queues = executable_->segments()[segment].queues;
  const std::string& where = queues_.NameOf(queues[0]);
  if (graphs_.empty() || outcome_->Stopped(where)) return false;
  CudaGraphCache::Graph& graph = graphs_[segment];
  if (graph.instance == nullptr && !graph.refused) {
    absl::StatusOr<Owned<cudaGraphExec_t>> captured = queues_.CaptureOn(queues, feed);
    if (captured.ok()) {
      graph.instance = *std::move(captured);
    } else if (capture_ == Capture::kAtOnce) {
      outcome_->Fail(where, captured.status());
    } else {
      // Nothing has run, and a failure that was not the capture's own will come again.
      graph.refused = true;
    }
  }
  if (graph.instance == nullptr || outcome_->Stopped(where)) return false;
  queues_.Launch(graph.instance, queues);
  return true;
}

void CudaStreams::Finish(Outcome& outcome) {
  ReportTo(outcome);
  unfinished_ = false;
  Conclude(TakeTurn());
}

void CudaStreams::Disconnect() {
  if (transport_ != nullptr) transport_->Abort();
}

void CudaStreams::Conclude(const TransportTurn& turn) {
  abandoned_ = !queues_.DrainAll();
  if (abandoned_) {
    if (turn.held()) transport_->Abort();
    return queues_.AbandonAll();
  }
  for (int i = 0; const DataCheck& check : executable_->checks()) {
    const Complaint& made = *complaint(i++);
    if (made.raised) outcome_->Fail(check.label, BadInput(check.explain(made.value)));
  }
}

}  // namespace plait::internal::cuda
