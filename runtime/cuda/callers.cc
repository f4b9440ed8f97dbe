#include "plait/runtime/cuda/callers.h"

#include <algorithm>
#include <mutex>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/replay.h"

namespace plait::internal::cuda {
namespace {

// An event on the legacy default stream would miss non-blocking streams, such as PyTorch's side
// streams. Synchronising the device would cover those, but could not be cancelled.
absl::Status RecordEveryStream(int gpu, cudaEvent_t event, RunStatus& run_status) {
  std::unique_lock no_capture(CaptureLock(), std::defer_lock);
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

void FollowCallers(Queues& queues, std::span<const Device> gpus, std::span<const GpuStream> streams,
                   RunStatus& run_status) {
  const int first = queues.all()[0];
  for (const Device& gpu : gpus) {
    if (std::ranges::count(streams, gpu.gpu, &GpuStream::gpu) > 0) continue;
    queues.WaitForForeign(first, gpu.gpu, [&](cudaEvent_t event) {
      return RecordEveryStream(gpu.gpu, event, run_status);
    });
  }
  for (const GpuStream& stream : streams) {
    queues.WaitForForeign(first, stream.gpu, [&](cudaEvent_t event) {
      return Check(cudaEventRecord(event, static_cast<cudaStream_t>(stream.handle)),
                   "follow the caller's stream");
    });
  }
  queues.Fork(first, queues.all());
}

void LeadCallers(Queues& queues, std::span<const GpuStream> streams) {
  const int first = queues.all()[0];
  queues.Join(queues.all(), first);
  queues.SignalForeign(first, [&](cudaEvent_t event) {
    absl::Status status;
    for (const GpuStream& stream : streams) {
      const DeviceGuard guard(stream.gpu);
      status.Update(Check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream.handle), event, 0),
                          "have the caller's stream wait"));
    }
    return status;
  });
}

}  // namespace plait::internal::cuda
