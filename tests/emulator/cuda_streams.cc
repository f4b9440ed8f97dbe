// Emulates the CUDA runtime: streams, events and graphs.
#include <cuda.h>

#include <map>
#include <ranges>
#include <set>
#include <thread>
#include <utility>

#include "plait/tests/emulator/runtime_call.h"

using namespace plait::emulator;  // NOLINT(google-build-using-namespace): these must be global.

// An event stands for what was on a stream when the host recorded it, and for nothing until then.
struct CUevent_st {
  int gpu;
  OperationPtr operation;
  std::shared_ptr<CUgraph_st> capture;
};

struct CUgraphExec_st {
  int gpu;
  std::vector<OperationPtr> operations;
};

namespace {

// A stream that has been destroyed stays known until its work has ended.
struct KnownStream {
  std::unique_ptr<CUstream_st> stream;
  bool destroyed = false;
};

std::map<cudaStream_t, KnownStream>& KnownStreams() {
  static auto& streams = *new std::map<cudaStream_t, KnownStream>;
  return streams;
}

cudaStream_t NewStream() {
  std::erase_if(KnownStreams(), [](const auto& entry) {
    return entry.second.destroyed && (entry.first->last == nullptr || entry.first->last->done);
  });
  auto* stream = new CUstream_st{CurrentGpu()};
  KnownStreams()[stream].stream.reset(stream);
  return stream;
}

// Plait puts no work on a default stream, but it may order its own with one.
cudaStream_t ResolveNullToo(cudaStream_t stream) {
  cudaStream_t resolved = Resolve(stream == nullptr ? cudaStreamLegacy : stream);
  Require(KnownStreams().contains(resolved) && !KnownStreams()[resolved].destroyed,
          "there is no such stream");
  return resolved;
}

void JoinCapture(cudaStream_t stream, const std::shared_ptr<CUgraph_st>& capture) {
  stream->capture = capture;
  stream->last_before_capture = std::exchange(stream->last, nullptr);
  capture->streams.push_back(stream);
}

bool AllLeadTo(const OperationPtr& last, const std::vector<OperationPtr>& operations) {
  std::set<OperationPtr> leading = {last};
  for (const OperationPtr& operation : std::views::reverse(operations)) {
    if (!leading.contains(operation)) return false;
    leading.insert(operation->after.begin(), operation->after.end());
  }
  return true;
}

cudaError_t Query(const OperationPtr& operation, bool captured) {
  RequireNoCapture();
  Require(!captured, "this is part of a capture");
  const bool done = RunTowards(operation);
  const cudaError_t lost = LostWith(CurrentGpu());
  return lost != cudaSuccess || done ? lost : cudaErrorNotReady;
}

template <class Handle>
cudaError_t Destroy(Handle* handle) {
  return Enter("destroying a handle", cudaErrorInvalidValue, [&] {
    delete handle;
    return LostWith(CurrentGpu());
  });
}

}  // namespace

cudaStream_t plait::emulator::Resolve(cudaStream_t stream) {
  static auto& defaults = *new std::map<std::pair<int, std::thread::id>, cudaStream_t>;
  if (stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  const auto owner = stream == cudaStreamLegacy ? std::thread::id() : std::this_thread::get_id();
  cudaStream_t& found = defaults[{CurrentGpu(), owner}];
  if (found == nullptr) found = NewStream();
  return found;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA spells them otherwise.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return FallibleCall(cudaErrorMemoryAllocation, [&] {
    Require(flags == cudaStreamNonBlocking, "it would wait for the host program's default stream");
    *stream = NewStream();
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return FallibleCall(cudaErrorMemoryAllocation, [&] { *event = new CUevent_st{CurrentGpu()}; });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Enter("cudaStreamDestroy", cudaErrorInvalidValue, [&] {
    KnownStreams().at(ResolveNullToo(stream)).destroyed = true;
    return LostWith(CurrentGpu());
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return Destroy(graph); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return RuntimeCall([&] {
    stream = ResolveNullToo(stream);
    return Query(stream->last, stream->capture != nullptr);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return RuntimeCall([&] { return Query(event->operation, event->capture != nullptr); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    stream = ResolveNullToo(stream);
    Require(event->gpu == stream->gpu, "the event and the stream are of different devices");
    *event = {event->gpu, Enqueue(stream, {}), stream->capture};
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return Enter("cuCtxRecordEvent", CUDA_ERROR_INVALID_HANDLE, [&] {
    CUcontext events_own = nullptr;
    cuDevicePrimaryCtxRetain(&events_own, event->gpu);
    Require(context == events_own, "the event is of another context");
    if (LostWith(event->gpu) != cudaSuccess) return static_cast<CUresult>(LostWith(event->gpu));
    if (FailsNow()) return CUDA_ERROR_UNKNOWN;
    const OperationPtr all = std::make_shared<Operation>();
    bool capturing = false;
    for (cudaStream_t stream : KnownStreams() | std::views::keys) {
      if (stream->gpu != event->gpu) continue;
      if (stream->capture != nullptr) capturing = stream->capture->invalidated = true;
      all->after.push_back(stream->last);
    }
    if (capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    ++tally().context_records;
    Submit(all);
    *event = {event->gpu, all};
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return FallibleCall(cudaErrorUnknown, [&] {
    stream = ResolveNullToo(stream);
    Require(event->operation != nullptr,
            "the event has not been recorded, so this waits for nothing");
    if (event->capture != nullptr && stream->capture == nullptr) {
      Require(!event->capture->streams.empty(), "the event is from a capture that has ended");
      JoinCapture(stream, event->capture);
    }
    Require(event->capture == stream->capture, "a capture cannot depend on work outside it");
    if (++tally().waits != controls().ignored_wait) Enqueue(stream, {.after = {event->operation}});
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return FallibleCall(cudaErrorUnknown, [&] {
    RequireNoCapture();
    Require(mode == cudaStreamCaptureModeThreadLocal,
            "other threads would be kept from using CUDA");
    ++tally().captures;
    ThreadIsCapturing() = true;
    JoinCapture(stream, std::make_shared<CUgraph_st>());
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return Enter("cudaStreamEndCapture", cudaErrorInvalidValue, [&] {
    const std::shared_ptr<CUgraph_st> capture = stream->capture;
    Require(std::exchange(ThreadIsCapturing(), false) && capture->streams[0] == stream,
            "this thread began no capture on this stream");
    const bool joined = AllLeadTo(stream->last, capture->operations);
    for (cudaStream_t member : std::exchange(capture->streams, {})) {
      member->capture = nullptr;
      member->last = std::exchange(member->last_before_capture, nullptr);
    }
    if (capture->invalidated) return last_error = cudaErrorStreamCaptureInvalidated;
    if (!joined) return last_error = cudaErrorStreamCaptureUnjoined;
    *graph = new CUgraph_st{std::exchange(capture->operations, {})};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return FallibleCall(cudaErrorMemoryAllocation,
                      [&] { *executable = new CUgraphExec_st{CurrentGpu(), graph->operations}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return FallibleCall(cudaErrorUnknown, [&] {
    RequireCurrent(stream);
    Require(graph->gpu == stream->gpu && stream->capture == nullptr,
            "it cannot run on this stream");
    ++tally().graph_launches;
    // Where a captured operation came after nothing, its copy comes after the stream.
    std::map<OperationPtr, OperationPtr> copies = {{nullptr, stream->last}};
    Operation end;
    for (const OperationPtr& captured : graph->operations) {
      const OperationPtr copy = copies[captured] = std::make_shared<Operation>(*captured);
      for (OperationPtr& earlier : copy->after) earlier = copies.at(earlier);
      Submit(end.after.emplace_back(copy));
    }
    Enqueue(stream, std::move(end));
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
