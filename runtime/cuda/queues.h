// Implements a run context's queues as CUDA streams: it feeds them, orders them and waits for them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plait/runtime/cuda/api.h"
#include "plait/runtime/exec/gpu_transport.h"
#include "plait/runtime/kernel/run_status.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal::cuda {

// One thread at a time may feed each queue, and any thread may wait. A failure goes to the run's
// RunStatus, and a function that returns a bool says whether it succeeded.
class Queues {
 public:
  // The transport may be null. It and `run_status` must outlive the result.
  static absl::StatusOr<Queues> Create(const Topology& topology, Capture capture,
                                       GpuTransport* transport, RunStatus& run_status);

  // Makes sure that a queue has an event for each of its `records`.
  absl::Status Reserve(int queue, int records);

  // Returns the queues that have a stream.
  std::span<const int> all() const { return streamed_; }
  const std::string& NameOf(int queue) const { return states_[queue].name; }

  // Returns the stream to put one more operation on.
  cudaStream_t Next(int queue);
  void Record(int queue, int count);
  void Wait(int queue, int peer, int count);

  // Orders the later work of the queues `then` after all the work that is on `first`.
  bool Fork(int first, std::span<const int> then);
  // Orders the later work of `last` after all the work that is on `others`.
  bool Join(std::span<const int> others, int last);

  // The first queue stands between the caller's streams and the other queues, at both ends of a
  // run. So a run also comes after the one before it, whichever streams that had. See
  // Streams::Follow for the start. At the end, `streams` wait for all the work on the queues.
  void FollowCallers(std::span<const Device> gpus, std::span<const GpuStream> streams);
  void LeadCallers(std::span<const GpuStream> streams);

  // Captures what `feed` puts on these queues as a graph. A failure here does not fail the run.
  absl::StatusOr<Owned<cudaGraphExec_t>> CaptureOn(std::span<const int> queues,
                                                   absl::FunctionRef<void(RunStatus&)> feed);
  bool capturing(int queue) const { return states_[queue].capture != nullptr; }
  // Launches the graph on the first of the queues that it was captured on.
  void Launch(const Owned<cudaGraphExec_t>& graph, std::span<const int> queues);

  // Both wait for queued work, and return false if the run had to give up before it ended.
  bool Drain(int queue, std::string_view label);
  bool DrainAll();
  // Records that nobody will wait for the work that is queued.
  void AbandonAll() const;
  // Returns the names of the GPUs that may have work left.
  std::string BusyGpus() const;

 private:
  struct QueueState {
    int gpu;
    std::string name;
    Owned<cudaStream_t> stream;
    std::vector<Owned<cudaEvent_t>> records;  // Indexed by count - 1.
    Owned<cudaEvent_t> fence;
    Owned<cudaEvent_t> milestone;
    int since_milestone = 0;
    // Querying a stream would invalidate its capture, and other threads may query at any time. So
    // captures have a stream of their own.
    Owned<cudaStream_t> capture_stream;
    RunStatus* capture = nullptr;  // Failures go here while the queue is being captured.
  };

  RunStatus& StatusOf(int queue) const {
    return capturing(queue) ? *states_[queue].capture : *run_status_;
  }
  bool Mark(int queue, const Owned<cudaEvent_t>& event);
  bool Follow(int queue, const Owned<cudaEvent_t>& event);
  bool Report(int queue, const absl::Status& status) const;

  bool Await(absl::FunctionRef<cudaError_t()> query, std::string_view where);
  absl::Status Health() const;

  std::vector<QueueState> states_;  // Indexed by queue. Only local GPU queues have streams.
  std::vector<int> streamed_;
  GpuTransport* transport_ = nullptr;
  RunStatus* run_status_ = nullptr;
  bool graph_spans_gpus_ = false;  // If so, one stream may hold the work of all the GPUs.
};

}  // namespace plait::internal::cuda
