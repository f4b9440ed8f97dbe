// Drives a run on a context's GPUs, from its start to its final status.
#pragma once

#include <atomic>
#include <vector>

#include "plait/runtime/cuda/launch.h"
#include "plait/runtime/cuda/queues.h"
#include "plait/runtime/cuda/replay.h"
#include "plait/runtime/cuda/transport_lock.h"
#include "plait/runtime/exec/gpus.h"

namespace plait::internal::cuda {

class CudaStreams final : public Streams {
 public:
  // The transport may be null. It and `run_status` must outlive this object.
  CudaStreams(Queues queues, const Topology& topology, Capture capture, GpuTransport* transport,
              RunStatus& run_status);
  static CudaStreams& Of(const KernelContext& context) {
    return static_cast<CudaStreams&>(*context.streams);
  }

  absl::Status Load(std::span<const Executable* const> executables) override;
  void Follow(std::span<const Device> gpus, std::span<const GpuStream> streams) override;
  void Run(const Request& request, absl::FunctionRef<void()> feed) override;
  void Advance() override;
  void Finish() override;
  void Disconnect() override;
  bool abandoned() const override { return abandoned_; }

  bool Replay(int segment, absl::FunctionRef<void(RunStatus&)> feed) override;
  void Record(int queue, int count) override { queues_.Record(queue, count); }
  void Wait(int queue, int peer, int count) override { queues_.Wait(queue, peer, count); }
  void Drain(int queue, std::string_view label) override { queues_.Drain(queue, label); }

  Queues& queues() { return queues_; }
  DeviceError* device_error(int check) const {
    return reinterpret_cast<DeviceError*>(device_errors_.get()) + first_check_ + check;
  }

  // This is a barrier for the threads of any lists, each of which passes through rising stages in a
  // run. It waits until all of `party` have reached `stage`, as `self` has, or returns false.
  bool Meet(int self, std::span<const int> party, int stage, absl::FunctionRef<bool()> give_up);

 private:
  absl::Status Settle();
  TransportLock LockTransport();
  void Conclude(const TransportLock& lock, std::span<absl::Status> checked = {});

  Queues queues_;
  GpuTransport* transport_;
  RunStatus& run_status_;
  std::vector<Device> gpus_;
  bool has_cpu_;
  Capture capture_;
  CudaGraphCache cache_;
  std::vector<std::atomic<int>> stages_;  // Indexed by list. See `Meet`.

  std::vector<const Executable*> executables_;
  int current_ = 0;
  // The executables' checks lie end to end, and those of the current one start at `first_check_`.
  Memory device_errors_;
  int checks_ = 0;
  int first_check_ = 0;
  int device_error_capacity_ = 0;

  // Indexed by segment. It is empty if this run has none.
  std::span<CudaGraphCache::Graph> graphs_;
  bool unfinished_ = false;  // Runs are queued that nobody has waited for.
  bool abandoned_ = false;   // The last run left work on the streams.
};

}  // namespace plait::internal::cuda
