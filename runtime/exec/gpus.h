// Declares what the executor needs from GPUs. runtime/cuda implements it, in builds that have CUDA.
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

// Describes a kernel's check of its data. A GPU reports only the bad value, which `explain` words.
struct DataCheck {
  std::string_view label;
  std::function<std::string(int64_t)> explain;
};

// Holds the GPU queues of one run context. Failures are reported to that context's RunStatus.
class Streams {
 public:
  struct Request {
    std::span<std::byte* const> slots;
    std::span<const GpuStream> callers;
    bool may_replay;
    // If this is not empty, each executable's failed check goes here, and does not fail the run.
    std::span<absl::Status> checked;
  };

  virtual ~Streams() = default;

  // Prepares for runs that go through these executables in turn. Only a single one is replayed.
  virtual absl::Status Load(std::span<const Executable* const> executables) = 0;

  // Orders the next run after the work that the caller's `streams` have now, and after every stream
  // on each of `gpus` that has none of those. The host does not wait.
  virtual void Follow(std::span<const Device> gpus, std::span<const GpuStream> streams) = 0;
  // Calls `feed`, which must go through the executable's lists. It then makes the caller's streams
  // wait for the work if the request has any, and otherwise calls `Finish`.
  virtual void Run(const Request& request, absl::FunctionRef<void()> feed) = 0;
  // Lets `feed` go on to the next executable, whose work will follow that of those before it.
  virtual void Advance() = 0;
  // Returns when the GPUs have finished, or the run is interrupted.
  virtual void Finish() = 0;

  // Aborts the transport, which must be this session's alone.
  virtual void Disconnect() = 0;

  // Returns whether the last run was interrupted, and has not been seen to end.
  virtual bool abandoned() const = 0;

  // Queues a segment as one CUDA graph, and first captures it by calling `feed` if it must. Returns
  // false if the caller must go through the segment's actions itself.
  virtual bool Replay(int segment, absl::FunctionRef<void(RunStatus&)> feed) = 0;
  virtual void Record(int queue, int count) = 0;
  // `Record(peer, count)` must have been called. If `queue` is a CPU's, the caller waits.
  virtual void Wait(int queue, int peer, int count) = 0;
  // Waits for everything on a queue, and attributes any failure to `label`.
  virtual void Drain(int queue, std::string_view label) = 0;
};

// Represents the GPUs of one session. Any thread may use them.
class Gpus {
 public:
  // Holds each GPU's description, or why it cannot be used.
  using Inventory = std::vector<absl::StatusOr<DeviceInfo>>;

  // The code of an error is kNotFound if there seems to be no GPU to use.
  static absl::StatusOr<Inventory> TakeInventory();
  // Returns whether each GPU can access the memory of every other.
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

  // Prepares an instruction that uses a GPU's memory, with the rest of that GPU's part of `batch`.
  virtual absl::StatusOr<KernelFn> Prepare(const Plan& plan, const Instruction& first,
                                           std::span<const Instruction> batch,
                                           std::vector<DataCheck>& checks) = 0;

  // `run_status` must outlive the result.
  virtual absl::StatusOr<std::unique_ptr<Streams>> NewStreams(RunStatus& run_status) = 0;
};

}  // namespace plait::internal
