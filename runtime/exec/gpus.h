// What the executor asks of GPUs. runtime/cuda provides it, in builds that have CUDA.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "plait/runtime/base/device.h"
#include "plait/runtime/base/memory.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

class Executable;
class GpuTransport;

// A kernel's test of its data. A GPU can only report the bad value; this puts it in words.
struct DataCheck {
  std::string_view label;
  std::function<std::string(int64_t)> explain;
};

// The GPU queues of one run context. Failures go to the outcome of the run.
class Streams {
 public:
  struct Request {
    std::span<std::byte* const> slots;
    std::span<const GpuStream> callers;
    bool may_replay;
  };

  virtual ~Streams() = default;

  virtual absl::Status Load(const Executable& executable) = 0;

  // Has the next run come after the work that the caller's `streams` have now. On those of `gpus`
  // that have none of them, it comes after the work of every stream. The host does not wait.
  virtual void Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
                      RunStatus& run_status) = 0;
  // Calls `feed`, which must go through the executable's lists. Then it finishes, unless it has had
  // the caller's streams wait for the work.
  virtual void Run(const Request& request, RunStatus& run_status,
                   absl::FunctionRef<void()> feed) = 0;
  // Returns when the GPUs have finished, or the run is interrupted.
  virtual void Finish(RunStatus& run_status) = 0;

  // Aborts the transport, which must be this session's alone.
  virtual void Disconnect() = 0;

  // Whether the last run was interrupted, and has not been seen to end.
  virtual bool abandoned() const = 0;

  // Queues a segment as one graph, which `feed` may first have to fill. False if the caller must go
  // through the segment's actions itself.
  virtual bool Replay(int segment, absl::FunctionRef<void(RunStatus&)> feed) = 0;
  virtual void Record(int queue, int count) = 0;
  // `Record(peer, count)` must have been called. If `queue` is a CPU's, the caller waits.
  virtual void Wait(int queue, int peer, int count) = 0;
  // Waits for everything on a queue, and blames a failure on `label`.
  virtual void Drain(int queue, std::string_view label) = 0;
};

// The GPUs of one session. Any thread may use them.
class Gpus {
 public:
  static std::vector<DeviceInfo> Available();
  // See UnusableGpus.
  static std::vector<std::string> Unusable();
  // Says why, if this machine cannot use the GPU.
  static absl::StatusOr<DeviceInfo> Describe(Device gpu);
  // Whether each can reach the memory of every other.
  static bool ArePeers(std::span<const Device> gpus);

  static absl::StatusOr<std::shared_ptr<Gpus>> Open(const Topology& topology,
                                                    const CudaOptions& options,
                                                    std::shared_ptr<GpuTransport> transport);

  virtual ~Gpus() = default;

  virtual absl::StatusOr<Memory> Allocate(Device gpu, int64_t bytes) = 0;
  // Both return once the bytes have arrived.
  virtual absl::Status Upload(Device gpu, const std::byte* from, std::byte* to, int64_t bytes) = 0;
  virtual absl::Status Download(Device gpu, const std::byte* from, std::byte* to,
                                int64_t bytes) = 0;

  // For an instruction that touches a GPU's memory, with the rest of that GPU's part of its batch.
  virtual absl::StatusOr<KernelFn> Prepare(const Plan& plan, const Instruction& first,
                                           std::span<const Instruction> batch,
                                           std::vector<DataCheck>& checks) = 0;

  virtual absl::StatusOr<std::unique_ptr<Streams>> NewStreams() = 0;
};

}  // namespace plait::internal
