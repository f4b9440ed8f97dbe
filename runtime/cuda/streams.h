// Drives a run on a context's GPUs, from its start to its final status.
#pragma once

#include <memory>
#include <vector>

#include "plait/runtime/cuda/launch.h"
#include "plait/runtime/cuda/queues.h"
#include "plait/runtime/cuda/rendezvous.h"
#include "plait/runtime/cuda/replay.h"
#include "plait/runtime/cuda/transport_lock.h"
#include "plait/runtime/exec/gpus.h"

namespace plait::internal::cuda {

class CudaStreams final : public Streams {
 public:
  // The transport may be null. Otherwise it must outlive this object.
  CudaStreams(Queues queues, const Topology& topology, Capture capture, GpuTransport* transport);
  static CudaStreams& Of(const KernelContext& context) {
    return static_cast<CudaStreams&>(*context.streams);
  }

  absl::Status Load(const Executable& executable) override;
  void Follow(std::span<const Device> gpus, std::span<const GpuStream> streams,
              RunStatus& run_status) override;
  void Run(const Request& request, RunStatus& run_status, absl::FunctionRef<void()> feed) override;
  void Finish(RunStatus& run_status) override;
  void Disconnect() override;
  bool abandoned() const override { return abandoned_; }

  bool Replay(int segment, absl::FunctionRef<void(RunStatus&)> feed) override;
  void Record(int queue, int count) override { queues_.Record(queue, count); }
  void Wait(int queue, int peer, int count) override { queues_.Wait(queue, peer, count); }
  void Drain(int queue, std::string_view label) override { queues_.Drain(queue, label); }

  Queues& queues() { return queues_; }
  // Each thread of the rendezvous has the number of its list.
  Rendezvous& rendezvous() { return rendezvous_; }
  DeviceError* device_error(int check) const {
    return reinterpret_cast<DeviceError*>(device_errors_.get()) + check;
  }

 private:
  void ReportTo(RunStatus& run_status);
  absl::Status Settle();
  TransportLock LockTransport();
  void Conclude(const TransportLock& lock);

  Queues queues_;
  GpuTransport* transport_;
  std::vector<Device> gpus_;
  bool has_cpu_;
  Capture capture_;
  CudaGraphCache cache_;
  Rendezvous rendezvous_;

  const Executable* executable_ = nullptr;
  Memory device_errors_;
  int device_error_capacity_ = 0;

  RunStatus* run_status_ = nullptr;
  // Indexed by segment. It is empty if this run has none.
  std::span<CudaGraphCache::Graph> graphs_;
  bool unfinished_ = false;  // Runs are queued that nobody has waited for.
  bool abandoned_ = false;   // The last run left work on the streams.
};

}  // namespace plait::internal::cuda
