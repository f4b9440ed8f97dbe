#include "plait/runtime/cuda/queues.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/memory.h"

namespace plait::internal::cuda {
namespace {

constexpr std::string_view kFinishing = "finish the queued work";

// Captures share this lock. A call that would fail during a capture takes it exclusively.
std::shared_mutex capture_mutex;

// Returns a graph of what `queue_work` puts on `origin`, and on streams that fork from it and join
// it again. Those may be of other GPUs.
absl::StatusOr<Owned<cudaGraphExec_t>> CaptureGraph(const Owned<cudaStream_t>& origin,
                                                    absl::FunctionRef<void()> queue_work) {
  constexpr std::string_view kAction = "capture a CUDA graph";
  const DeviceGuard guard(GpuOf(origin));
  cudaGraph_t captured = nullptr;
  {
    const std::shared_lock capturing(capture_mutex);
    // In this mode other threads, the host program's among them, may go on using CUDA. One that
    // synchronises the whole GPU invalidates the capture.
    ABSL_RETURN_IF_ERROR(
        Check(cudaStreamBeginCapture(origin.get(), cudaStreamCaptureModeThreadLocal), kAction));
    queue_work();
    ABSL_RETURN_IF_ERROR(Check(cudaStreamEndCapture(origin.get(), &captured), kAction));
  }
  const Owned<cudaGraph_t> owner(captured, {GpuOf(origin)});
  cudaGraphExec_t graph = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaGraphInstantiate(&graph, captured, 0), kAction));
  return Owned<cudaGraphExec_t>(graph, {GpuOf(origin)});
}

// An event on the legacy default stream would miss non-blocking streams, such as PyTorch's side
// streams. Synchronising the device would cover those, but could not be cancelled.
absl::Status RecordEveryStream(int gpu, cudaEvent_t event, RunStatus& run_status) {
  std::unique_lock no_capture(capture_mutex, std::defer_lock);
  Poll([&] { return no_capture.try_lock() || run_status.Stopped("waiting for another run"); });
  if (!no_capture) return run_status.status();
  const cudaError_t error = RecordContext(gpu, event);
  if (error == cudaErrorStreamCaptureUnsupported) {
    return absl::FailedPreconditionError(
        "cannot wait for all of this GPU's streams while the program is capturing one; name the "
        "streams that use the run's tensors in its options");
  }
  return Check(error, "follow the caller's streams");
}

}  // namespace

absl::StatusOr<Queues> Queues::Create(const Topology& topology, Capture capture,
                                      GpuTransport* transport, RunStatus& run_status) {
  Queues self;
  self.transport_ = transport;
  self.run_status_ = &run_status;
  self.states_.resize(topology.queues());
  for (int queue = 0; queue < topology.queues(); ++queue) {
    const Device device = topology.DeviceOfQueue(queue);
    const bool copies = queue >= topology.size();
    const bool local = topology.IsLocal(queue % topology.size());
    if (!device.is_gpu() || !local || (copies && topology.size() == 1)) continue;
    QueueState& state = self.states_[queue] = {device.gpu, device.name()};
    const auto new_stream = [&] { return Annotate(state.name, NewStream(state.gpu, copies)); };
    ABSL_ASSIGN_OR_RETURN(state.stream, new_stream());
    if (capture != Capture::kNever) {
      ABSL_ASSIGN_OR_RETURN(state.capture_stream, new_stream());
    }
    ABSL_ASSIGN_OR_RETURN(state.fence, NewEvent(state.gpu));
    ABSL_ASSIGN_OR_RETURN(state.milestone, NewEvent(state.gpu));
    self.streamed_.push_back(queue);
  }
  return self;
}

absl::Status Queues::Reserve(int queue, int records) {
  QueueState& state = states_[queue];
  while (Count(state.records) < records) {
    ABSL_ASSIGN_OR_RETURN(Owned<cudaEvent_t> event, NewEvent(state.gpu));
    state.records.push_back(std::move(event));
  }
  return absl::OkStatus();
}

// CUDA blocks a caller that gets about a thousand operations ahead of a stream, with no timeout. A
// run that has a deadline, or a transport to watch, stays closer than that.
cudaStream_t Queues::Next(int queue) {
  constexpr int kMilestoneSpacing = 128;
  QueueState& state = states_[queue];
  if (capturing(queue)) return state.capture_stream.get();
  const bool watched = run_status_->interruptible() || transport_ != nullptr;
  if (watched && ++state.since_milestone == kMilestoneSpacing) {
    state.since_milestone = 0;
    Await([&] { return Query(state.milestone); }, state.name);
    Mark(queue, state.milestone);
  }
  return state.stream.get();
}

// After a failure no more work is queued, so events have nothing left to order.
void Queues::Record(int queue, int count) {
  const QueueState& state = states_[queue];
  if (!StatusOf(queue).Stopped(state.name)) Mark(queue, state.records[count - 1]);
}

void Queues::Wait(int queue, int peer, int count) {
  const Owned<cudaEvent_t>& event = states_[peer].records[count - 1];
  if (StatusOf(queue).Stopped(states_[peer].name)) return;
  if (states_[queue].stream != nullptr) {
    Follow(queue, event);
  } else {
    Await([&] { return Query(event); }, states_[peer].name);
  }
}

bool Queues::Fork(int first, std::span<const int> then) {
  const Owned<cudaEvent_t>& fence = states_[first].fence;
  bool marked = false;
  return std::ranges::all_of(then, [&](int queue) {
    return queue == first ||
           ((std::exchange(marked, true) || Mark(first, fence)) && Follow(queue, fence));
  });
}

bool Queues::Join(std::span<const int> others, int last) {
  bool joined = true;
  for (const int queue : others) joined = Fork(queue, std::array{last}) && joined;
  return joined;
}

void Queues::FollowCallers(std::span<const Device> gpus, std::span<const GpuStream> streams) {
  const int first = streamed_[0];
  const auto follow = [&](int gpu, absl::FunctionRef<absl::Status(cudaEvent_t)> record) {
    const int on_gpu = *std::ranges::find(streamed_, gpu, [&](int q) { return states_[q].gpu; });
    const Owned<cudaEvent_t>& fence = states_[on_gpu].fence;
    const DeviceGuard guard(gpu);
    if (Report(on_gpu, record(fence.get()))) Follow(first, fence);
  };
  for (const Device& gpu : gpus) {
    if (std::ranges::count(streams, gpu.gpu, &GpuStream::gpu) > 0) continue;
    follow(gpu.gpu,
           [&](cudaEvent_t event) { return RecordEveryStream(gpu.gpu, event, *run_status_); });
  }
  for (const GpuStream& stream : streams) {
    follow(stream.gpu, [&](cudaEvent_t event) {
      return Check(cudaEventRecord(event, static_cast<cudaStream_t>(stream.handle)),
                   "follow the caller's stream");
    });
  }
  Fork(first, streamed_);
}

void Queues::LeadCallers(std::span<const GpuStream> streams) {
  const int first = streamed_[0];
  const Owned<cudaEvent_t>& fence = states_[first].fence;
  Join(streamed_, first);
  if (!Mark(first, fence)) return;
  for (const auto& [gpu, handle] : streams) {
    const DeviceGuard guard(gpu);
    Report(first, Check(cudaStreamWaitEvent(static_cast<cudaStream_t>(handle), fence.get(), 0),
                        "have the caller's stream wait"));
  }
}

absl::StatusOr<Owned<cudaGraphExec_t>> Queues::CaptureOn(std::span<const int> queues,
                                                         absl::FunctionRef<void(RunStatus&)> feed) {
  RunStatus capture;
  for (const int queue : queues) states_[queue].capture = &capture;
  absl::StatusOr<Owned<cudaGraphExec_t>> graph =
      CaptureGraph(states_[queues[0]].capture_stream, [&] {
        if (!Fork(queues[0], queues)) return;
        feed(capture);
        Join(queues, queues[0]);
      });
  for (const int queue : queues) states_[queue].capture = nullptr;
  // After a failure, steps are missing from the graph.
  ABSL_RETURN_IF_ERROR(capture.status());
  return graph;
}

void Queues::Launch(const Owned<cudaGraphExec_t>& graph, std::span<const int> queues) {
  const int gpu = states_[queues[0]].gpu;
  if (std::ranges::any_of(queues, [&](int queue) { return states_[queue].gpu != gpu; })) {
    graph_spans_gpus_ = true;
  }
  const DeviceGuard guard(gpu);
  Report(queues[0], Check(cudaGraphLaunch(graph.get(), Next(queues[0])), "launch a graph"));
}

bool Queues::Mark(int queue, const Owned<cudaEvent_t>& event) {
  const DeviceGuard guard(states_[queue].gpu);
  return Report(queue, Check(cudaEventRecord(event.get(), Next(queue)), "record an event"));
}

bool Queues::Follow(int queue, const Owned<cudaEvent_t>& event) {
  const DeviceGuard guard(states_[queue].gpu);
  return Report(queue,
                Check(cudaStreamWaitEvent(Next(queue), event.get(), 0), "wait for an event"));
}

bool Queues::Report(int queue, const absl::Status& status) const {
  if (!status.ok()) StatusOf(queue).Fail(states_[queue].name, status);
  return status.ok();
}

bool Queues::Drain(int queue, std::string_view label) {
  return Await([&] { return Query(states_[queue].stream); }, label);
}

bool Queues::DrainAll() {
  const bool drained =
      std::ranges::all_of(streamed_, [&](int queue) { return Drain(queue, NameOf(queue)); });
  if (drained) graph_spans_gpus_ = false;
  return drained;
}

void Queues::AbandonAll() const {
  for (const int queue : streamed_) Abandon(states_[queue].stream);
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
    return !health.ok() || run_status_->Interrupted();
  });
  if (state != cudaErrorNotReady) {
    if (state != cudaSuccess) run_status_->Fail(where, Check(state, kFinishing));
    return true;
  }
  // The queue that was polled may only be waiting for the one that is at fault.
  const std::string waiting = "waiting for " + BusyGpus();
  if (!health.ok()) run_status_->Fail(waiting, health);
  run_status_->Stopped(waiting);
  return false;
}

// A transport does not notice that a GPU has faulted, and its peers would wait for ever.
absl::Status Queues::Health() const {
  for (const int queue : streamed_) {
    const cudaError_t state = Query(states_[queue].stream);
    if (state != cudaSuccess && state != cudaErrorNotReady) {
      return Annotate(states_[queue].name, Check(state, kFinishing));
    }
  }
  return transport_->Health();
}

std::string Queues::BusyGpus() const {
  const auto busy = [&](int queue) { return Query(states_[queue].stream) == cudaErrorNotReady; };
  const bool any_may_be = graph_spans_gpus_ && std::ranges::any_of(streamed_, busy);
  std::set<std::string_view> names;
  for (const int queue : streamed_) {
    if (any_may_be || busy(queue)) names.insert(NameOf(queue));
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace plait::internal::cuda
