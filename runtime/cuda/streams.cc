#include "plait/runtime/cuda/streams.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/memory.h"

namespace plait::internal::cuda {
namespace {

constexpr std::string_view kStarting = "cannot start a run";

}  // namespace

CudaStreams::CudaStreams(Queues queues, const Topology& topology, Capture capture,
                         GpuTransport* transport, RunStatus& run_status)
    : queues_(std::move(queues)),
      transport_(transport),
      run_status_(run_status),
      gpus_(topology.Gpus()),
      has_cpu_(std::ranges::count(topology.devices, Device()) > 0),
      capture_(capture),
      cache_(capture),
      stages_(topology.size()) {}

absl::Status CudaStreams::Load(std::span<const Executable* const> executables) {
  ABSL_RETURN_IF_ERROR(Annotate(kStarting, Settle()));
  executables_.assign(executables.begin(), executables.end());
  checks_ = 0;
  for (const Executable* executable : executables) {
    checks_ += Count(executable->checks());
    for (const int queue : queues_.all()) {
      ABSL_RETURN_IF_ERROR(queues_.Reserve(queue, executable->records(queue)));
    }
  }
  if (checks_ > device_error_capacity_) {
    const auto capacity = static_cast<int>(std::bit_ceil(static_cast<unsigned>(checks_)));
    ABSL_ASSIGN_OR_RETURN(device_errors_,
                          AllocatePinned(gpus_[0].gpu, capacity * int64_t{sizeof(DeviceError)}));
    device_error_capacity_ = capacity;
    cache_.Clear();  // Its graphs have the old address.
  }
  if (executables.size() == 1) cache_.Select(*executables[0]);
  return absl::OkStatus();
}

// Work that a run abandoned uses this context's memory, so the next run must wait for it.
absl::Status CudaStreams::Settle() {
  if (abandoned_ && !Poll([&] { return queues_.BusyGpus().empty(); }, std::chrono::seconds(2))) {
    return absl::UnavailableError(
        absl::StrCat("the work of a run that was given up still occupies ", queues_.BusyGpus()));
  }
  abandoned_ = false;
  return absl::OkStatus();
}

TransportLock CudaStreams::LockTransport() {
  return TransportLock(transport_ != nullptr ? std::span(gpus_) : std::span<Device>(),
                       [&] { return run_status_.Stopped("waiting for NCCL"); });
}

void CudaStreams::Follow(std::span<const Device> gpus, std::span<const GpuStream> streams) {
  if (const absl::Status settled = Settle(); !settled.ok()) {
    return run_status_.Fail(kStarting, settled);
  }
  queues_.FollowCallers(gpus, streams);
}

void CudaStreams::Run(const Request& request, absl::FunctionRef<void()> feed) {
  if (const absl::Status settled = Settle(); !settled.ok()) {
    return run_status_.Fail(kStarting, settled);
  }
  const TransportLock lock = LockTransport();
  if (lock.held() && !transport_->connected()) {
    // Connecting takes seconds, so it is not timed, or no run with a short timeout would pass it.
    if (const absl::Status status = transport_->Connect(); !status.ok()) {
      run_status_.Fail(kStarting, status);
    }
    run_status_.RestartClock();
  }
  current_ = first_check_ = 0;
  for (int i = 0; i < checks_ && !unfinished_; ++i) device_error(i)->raised = false;
  // A CPU reads the caller's tensors from a GPU without a queue, so only the host can wait.
  if (has_cpu_) queues_.Drain(queues_.all()[0], "waiting for the caller's streams");

  if (!run_status_.Stopped(kStarting)) {
    graphs_ = request.may_replay ? cache_.Lookup(request.slots) : decltype(graphs_)();
    std::ranges::fill(stages_, 0);
    feed();
  }
  if (lock.held() && run_status_.failed() && !transport_->Health().ok()) transport_->Abort();
  const bool for_callers = !request.callers.empty();
  if (for_callers) queues_.LeadCallers(request.callers);
  // Messages must not outlast the lock: the next run might abort them, or deadlock with them.
  unfinished_ = for_callers && transport_ == nullptr && !run_status_.Stopped(kStarting);
  if (!unfinished_) Conclude(lock, request.checked);
}

// Work without exchanges stays on each comp node's main queue, whose own order is enough.
void CudaStreams::Advance() {
  const Executable& last = *executables_[current_];
  const Executable& next = *executables_[++current_];
  first_check_ += Count(last.checks());
  std::ranges::fill(stages_, 0);
  if (!last.exchanges() && !next.exchanges()) return;
  if (has_cpu_) {
    queues_.DrainAll();
  } else {
    queues_.Join(queues_.all(), queues_.all()[0]);
    queues_.Fork(queues_.all()[0], queues_.all());
  }
}

bool CudaStreams::Replay(int segment, absl::FunctionRef<void(RunStatus&)> feed) {
  const std::span<const int> queues = executables_[current_]->segments()[segment].queues;
  const std::string& where = queues_.NameOf(queues[0]);
  if (graphs_.empty() || run_status_.Stopped(where)) return false;
  CudaGraphCache::Graph& graph = graphs_[segment];
  if (graph.instance == nullptr && !graph.refused) {
    absl::StatusOr<Owned<cudaGraphExec_t>> captured = queues_.CaptureOn(queues, feed);
    if (captured.ok()) {
      graph.instance = *std::move(captured);
    } else if (capture_ == Capture::kAtOnce) {
      run_status_.Fail(where, captured.status());
    } else {
      // Nothing has run yet, and a failure that the capture did not cause will happen again.
      graph.refused = true;
    }
  }
  if (graph.instance == nullptr || run_status_.Stopped(where)) return false;
  queues_.Launch(graph.instance, queues);
  return true;
}

bool CudaStreams::Meet(int self, std::span<const int> party, int stage,
                       absl::FunctionRef<bool()> give_up) {
  stages_[self] = stage;
  bool met = false;
  Poll([&] {
    met = std::ranges::all_of(party, [&](int list) { return stages_[list] >= stage; });
    return met || give_up();
  });
  return met;
}

void CudaStreams::Finish() {
  unfinished_ = false;
  Conclude(LockTransport());
}

void CudaStreams::Disconnect() {
  if (transport_ != nullptr) transport_->Abort();
}

void CudaStreams::Conclude(const TransportLock& lock, std::span<absl::Status> checked) {
  abandoned_ = !queues_.DrainAll();
  if (abandoned_) {
    if (lock.held()) transport_->Abort();
    return queues_.AbandonAll();
  }
  first_check_ = 0;
  for (int i = 0, next = 0; i < Count(executables_); ++i) {
    for (const DataCheck& check : executables_[i]->checks()) {
      const DeviceError& made = *device_error(next++);
      if (!made.raised) continue;
      const absl::Status error = BadInput(check.explain(made.value));
      if (checked.empty()) {
        run_status_.Fail(check.label, error);
      } else {
        checked[i].Update(Annotate(check.label, error));
      }
    }
  }
}

}  // namespace plait::internal::cuda
