// Implements BoundRun: a plan and a run context, bound to a run's inputs and outputs.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "plait/graph/io/host_tensor.h"
#include "plait/graph/session/engine.h"
#include "plait/graph/session/state_memory.h"

namespace plait::internal {

inline constexpr Phase kBindingInputs = "binding inputs";

// Makes the host tensors of `inputs` dense, and gives them their declared types.
absl::Status Convert(const Program& program, TensorRefs& inputs);

// Returns `dims` together with the sizes that the states were made with.
absl::StatusOr<DimSizes> WithDimsOf(const StateMemory* states, const Engine& engine, DimSizes dims);

// Checks a run's tensors. `measured` has the distributions of the inputs that come as own pieces.
absl::StatusOr<PlanKey> PlanKeyFor(const Engine& engine, const TensorRefs& inputs,
                                   const TensorRefs* outputs, DimSizes dims,
                                   const std::map<std::string, Distribution>& measured = {});

class Binding final : ThreadPool::Job {
 public:
  enum class Updates : uint8_t { kLeftOut, kDiscarded, kApplied };

  // If `states` is null, the binding makes its own.
  Binding(std::shared_ptr<Engine> engine, std::shared_ptr<const StateMemory> states)
      : engine_(std::move(engine)),
        states_(std::move(states)),
        context_(engine_->contexts().Take()) {}
  ~Binding();

  const Engine& engine() const { return *engine_; }

  // Without `outputs`, the run computes them all, and its inputs are converted and fed only now.
  absl::Status Bind(TensorRefs inputs, const TensorRefs* outputs, const DimSizes& dims,
                    Updates updates);

  absl::Status Run(const RunOptions& options);
  absl::Status Start(RunOptions options, std::function<void(const absl::Status&)> on_done);
  absl::Status Enqueue(std::span<const GpuStream> streams);
  absl::Status Wait(const RunOptions& options);

  absl::StatusOr<TensorMap> Outputs();
  absl::StatusOr<Tensor> Output(std::string_view name);
  absl::StatusOr<std::vector<Tensor>> OwnPieces(std::string_view name) const;

 private:
  using Time = RunStatus::Clock::time_point;
  enum class State : uint8_t { kIdle, kStarted, kEnqueued };

  // Holds the memory that the plan's slots point into.
  struct Slots {
    Frame frame;
    // Every run copies these before and after the plan.
    std::vector<HostTensor> feeds;
    std::vector<HostTensor> fetches;
    std::vector<std::string> fetched_names;
    // These inputs were fed once or are used in place, and these outputs are fetched on request.
    std::vector<HostTensor> held;
    std::map<std::string_view, std::pair<const Port*, HostTensor>> allocated;
    std::optional<HostTensor> scaling;  // A plan has this input if it scales its losses.
    std::vector<Device> callers_gpus;   // These GPUs hold the caller's tensors.
  };

  absl::Status BindAll();
  absl::Status BindInput(const Port& port);
  absl::Status BindScaling(const Port& port);
  absl::Status BindOutput(const Port& port);
  absl::StatusOr<HostTensor> BindOnHost(const Port& port, const HostCopies& copies, Tensor whole);
  void BindOnDevices(const Port& port, const TensorRef& ref, const IoLayout& layout);
  void BindPieces(const Port& port, const DevicePieces& pieces);
  // Checks that every process is about to do this same run.
  absl::Status CompareRuns(const absl::Status& status);
  absl::Status CheckFinished(std::string_view output) const;

  // Waits for a run that was started or enqueued. It returns only an enqueued run's failure, which
  // is reported nowhere else.
  absl::Status MakeIdle(const RunOptions& options);
  absl::Status FollowCaller(const RunOptions& options);
  absl::Status RunNow(const RunOptions& options, Time start, absl::Status readiness);
  absl::Status RunOnCurrentParams(const RunOptions& options, Time start, absl::Status readiness);
  // Runs the plan, more than once if `loss_scale` turns out to be too high.
  absl::Status RunPlan(const RunOptions& options, Time start, absl::Status readiness,
                       LossScale& loss_scale);
  absl::Status FeedScaling(Scaling scaling, const RunOptions& options, Time start);
  absl::Status Fetch(const RunOptions& options, Time start);
  void Work() noexcept override;

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<const StateMemory> states_;
  std::unique_ptr<RunContext> context_;
  Updates updates_ = Updates::kLeftOut;
  TensorRefs inputs_;
  TensorRefs outputs_;
  PlanKey key_;
  std::shared_ptr<const Compiled> compiled_;
  Slots slots_;
  size_t fingerprint_ = 0;  // See Coordinator::last_compared.

  State state_ = State::kIdle;
  std::optional<absl::Status> result_;  // It is the status of the last run.
  // These pass a started run to its worker.
  std::atomic<int> unfinished_ = 0;
  Time started_at_;
  RunOptions started_with_;
  absl::Status started_ready_;
  std::function<void(const absl::Status&)> on_done_;
};

}  // namespace plait::internal
