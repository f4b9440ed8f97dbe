// One run's hold on a plan, a run context, and its inputs and outputs.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "plait/graph/session/engine.h"

namespace plait::internal {

// See BoundRun, which is a handle to this.
class Binding final : ThreadPool::Job {
 public:
  enum class Updates : uint8_t { kLeftOut, kDiscarded, kApplied };

  explicit Binding(std::shared_ptr<Engine> engine)
      : engine_(std::move(engine)), context_(engine_->contexts().Take()) {}
  ~Binding();

  const Engine& engine() const { return *engine_; }

  // With no `outputs`, it computes them all, and inputs are converted and read now, not at each
  // run.
  absl::Status Bind(const TensorRefs& inputs, const TensorRefs* outputs, const DimSizes& dims,
                    Updates updates);

  absl::Status Run(const RunOptions& options);
  absl::Status Start(RunOptions options, std::function<void(const absl::Status&)> on_done);
  absl::Status Enqueue(std::span<const GpuStream> streams);
  absl::Status Wait(const RunOptions& options);

  absl::StatusOr<TensorMap> Outputs() const;
  absl::StatusOr<Tensor> Output(std::string_view name) const;
  absl::StatusOr<std::vector<Tensor>> OwnPieces(std::string_view name) const;

  // Whether messages that were given up may still use its memory.
  bool stranded() const;

 private:
  enum class State : uint8_t { kIdle, kStarted, kEnqueued };

  struct AllocatedOutput {
    const Port* port;
    OutputBuffers buffers;
  };

  absl::Status BindHere(const TensorRefs& inputs, const TensorRefs* outputs);
  absl::Status BindPorts();
  absl::Status BindInput(const Port& port);
  absl::Status BindOutput(const Port& port);
  void BindSlots(const Port& port, const DevicePieces& pieces);
  void BindAttached(const Port& port, const TensorRef& ref, const Attachment& attachment);
  HostCopies Fetching(const Port& port, const OutputBuffers& buffers) const;

  absl::StatusOr<const AllocatedOutput*> Finished(std::string_view name) const;

  // Ends what was started or queued. Only the latter's failure is returned, since nobody else hears
  // it.
  absl::Status MakeIdle(const RunOptions& options);
  absl::Status FollowCaller(const RunOptions& options);
  absl::Status RunNow(const RunOptions& options, RunStatus::Clock::time_point start,
                      absl::Status readiness);
  absl::Status RunOnCurrentParams(const RunOptions& options, RunStatus::Clock::time_point start,
                                  absl::Status readiness);
  absl::Status Agree(const absl::Status& status);
  void Work() noexcept override;

  std::shared_ptr<Engine> engine_;
  std::unique_ptr<RunContext> context_;
  PlanKey key_;
  std::shared_ptr<const Compiled> compiled_;
  Updates updates_ = Updates::kLeftOut;
  size_t identity_ = 0;  // It is the same in processes that have bound the same run.
  TensorRefs input_refs_;
  TensorRefs output_refs_;

  std::vector<DevicePieces> inputs_;
  std::map<std::string_view, AllocatedOutput> allocated_;  // The outputs that are Plait's.
  std::vector<OutputBuffers> written_;  // Those that are the caller's, on the host.
  std::vector<Device> callers_gpus_;    // Those that hold the caller's memory.
  HostCopies before_;
  HostCopies after_;

  State state_ = State::kIdle;
  std::optional<absl::Status> result_;  // Of the last run.
  std::atomic<int> unfinished_ = 0;
  RunStatus::Clock::time_point started_at_;
  RunOptions started_with_;
  absl::Status started_ready_;
  std::function<void(const absl::Status&)> on_done_;
};

}  // namespace plait::internal
