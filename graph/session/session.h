// Compiles and runs a graph. docs/embedding.md has the rules for threads and for memory.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/graph/io/tensor_ref.h"
#include "plait/graph/report/report.h"
#include "plait/graph/target/options.h"
#include "plait/runtime/kernel/observer.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait {
namespace internal {
class Engine;
class Binding;
class Runner;
struct StateMemory;
}  // namespace internal

// A handle to the memory of a graph's states, which its copies share. One run at a time may use it.
// After a run on GPUs is interrupted, call that run's `Wait` before another run uses the state.
class State {
 public:
  // A run that is bound without a state gets a new one of its own.
  State() = default;

 private:
  friend class Session;
  friend class internal::Runner;

  std::shared_ptr<const internal::StateMemory> memory_;
};

// A bound run has its inputs and outputs in place, and can be repeated. One thread at a time may
// use it. It keeps what it needs of its session alive, and waits for its work when it is destroyed.
class BoundRun {
 public:
  // Computes the outputs, after the work that is queued on the GPUs that hold the caller's tensors.
  // `options.streams` can limit that to certain streams. Plait allocates nothing here.
  absl::Status Run(const RunOptions& options = {});

  // Starts the same work on one of the session's threads. `on_done` is called there, before `Wait`
  // returns; it must not throw, or use or destroy this run. The timeout counts from now. A run that
  // spans processes cannot be started.
  absl::Status Start(RunOptions options = {},
                     std::function<void(const absl::Status&)> on_done = {});

  // Queues the run after the work on all these streams, and before the work that is queued on them
  // later. The host does not wait, unless NCCL is in use. The comp nodes and the caller's memory
  // must all be on GPUs.
  absl::Status Enqueue(std::span<const GpuStream> streams);

  // Waits for the run that was started, or all that were enqueued, and for any work that an
  // interrupted run has left on a GPU. The options limit only the waits for GPUs.
  absl::Status Wait(const RunOptions& options = {});

  // These return the last run's outputs that Plait allocated, whole. The next run overwrites them.
  absl::StatusOr<TensorMap> Outputs();
  absl::StatusOr<Tensor> Output(std::string_view name);
  // Returns an output's piece at each local position, on the host. It involves no other process.
  absl::StatusOr<std::vector<Tensor>> OwnPieces(std::string_view name);

 private:
  friend class Session;

  BoundRun() = default;

  struct Release {
    void operator()(internal::Binding* binding) const;
  };

  std::unique_ptr<internal::Binding, Release> binding_;
};

// Reports what a session keeps for later runs.
struct CacheStats {
  int plans;
  int64_t bytes;  // It counts the plans, and the memory that no run is using.
};

struct SaveOptions {
  // Keeps only what the graph's weights file has and what is trained, to take that file's place.
  bool weights_only = false;
  Metadata metadata;
};

// A graph that is ready to run: its weights loaded, and a plan cached for each recent set of
// input shapes. Copies share all of that, and any number of threads may run them at once.
class Session {
 public:
  const std::vector<Declaration>& inputs() const;
  const std::vector<Declaration>& states() const;
  std::set<std::string> dim_names() const;
  std::vector<std::string> outputs() const;
  // Returns the name, the dtype and the shape of each output, as `Var::shape` gives it.
  std::vector<Declaration> output_types() const;

  // Runs the graph on the tensors that are named after its inputs, converted as by `Tensor::To`. A
  // float tensor cannot feed an integer input.
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs, const RunOptions& options = {}) const;

  // Plans for these inputs and puts them in place. If an input needs no conversion, the CPU may
  // read it in place at every run. A GPU gets a copy now.
  absl::StatusOr<BoundRun> Bind(const TensorMap& inputs) const;

  // Every run reads `inputs` anew, and computes only `outputs`. It copies them only where a piece
  // is needed on another device, or with other strides. `dims` sizes dims that no input has.
  absl::StatusOr<BoundRun> Bind(const TensorRefs& inputs, const TensorRefs& outputs,
                                const DimSizes& dims = {}, const State& state = {}) const;

  // Returns a new copy of the graph's states, all zeros. `dims` sizes the dims of their shapes, for
  // every run that uses the result.
  absl::StatusOr<State> NewState(const DimSizes& dims = {}) const;

  // Returns the shapes, pieces and memory of a run with these sizes for the named dims.
  absl::StatusOr<PlanReport> Explain(const DimSizes& dims = {},
                                     Listings listings = Listings::kNone) const;

  // Runs on zeros of these sizes, so that a `Run` with them finds its plan and its memory ready.
  // It changes no param.
  absl::Status WarmUp(const DimSizes& dims = {}) const;

  CacheStats cache_stats() const;

  // Returns whether the session's runs change params. Such runs happen one at a time.
  bool updates() const;
  // Returns a copy whose runs change no param. They never wait for a run that does, and see the
  // params as they were either before it or after it.
  Session WithoutUpdates() const;

  // Returns a copy of every param, an optimiser's state included, under its key.
  absl::StatusOr<TensorMap> Params() const;
  // Saves the params and the other tensors of the weights file, completely or not at all. If there
  // are several processes, rank 0 writes.
  absl::Status Save(const std::string& path, const SaveOptions& options = {}) const;

  // This is internal. On rank 0, it calls `write` with the graph and its params, unquantised.
  using ParamWriter = std::function<absl::Status(const internal::Program&, const TensorMap&)>;
  absl::Status WriteParams(const std::string& path, const ParamWriter& write) const;

 private:
  friend class Batcher;
  friend class internal::Runner;
  friend absl::StatusOr<Session> Compile(const Graph& graph, const SessionOptions& options);
  explicit Session(std::shared_ptr<internal::Engine> engine) : engine_(std::move(engine)) {}

  absl::StatusOr<BoundRun> NewRun(TensorRefs inputs, const TensorRefs* outputs,
                                  const DimSizes& dims, const State& state = {},
                                  bool warm_up = false) const;

  std::shared_ptr<internal::Engine> engine_;
  bool read_only_ = false;
};

// The session does not refer to the graph afterwards. Mistakes that depend on the size of a named
// dim are reported here if `options.dims` sizes them all, and otherwise by the first run.
absl::StatusOr<Session> Compile(const Graph& graph, const SessionOptions& options = {});

}  // namespace plait
