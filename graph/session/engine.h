// Holds what all runs of a session share.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "plait/comm/process/coordinator.h"
#include "plait/graph/params/digests.h"
#include "plait/graph/params/param_store.h"
#include "plait/graph/params/prepacked_weights.h"
#include "plait/graph/report/memory_usage.h"
#include "plait/graph/session/context_pool.h"
#include "plait/graph/session/plan_cache.h"
#include "plait/graph/target/target.h"
#include "plait/runtime/base/thread_pool.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {

class FloatWeights;

// Returns the error for the use of an engine that is `inherited`.
absl::Status InheritedError();

class Engine {
 public:
  static absl::StatusOr<std::shared_ptr<Engine>> Create(const Graph& graph,
                                                        const SessionOptions& options);

  // Returns whether this process is a fork of the engine's creator. A child has none of the
  // threads, and has locks that nobody will release, so it must not use the engine or destroy it.
  bool inherited() const;

  const Program& program() const { return program_; }
  const Target& target() const { return target_; }
  const Mesh& mesh() const { return target_.mesh; }
  const CompNodes& comp_nodes() const { return comp_nodes_; }
  Coordinator& coordinator() const { return *coordinator_; }
  ParamStore& params() { return params_; }
  PrepackedWeights& prepacked() { return prepacked_; }
  ThreadPool& threads() { return *threads_; }
  const PlanCache& plans() const { return plans_; }
  ContextPool& contexts() { return contexts_; }

  const std::string& checkpoint() const { return checkpoint_; }
  // Opens the weights or the checkpoint. A session that trains gets the file that it was compiled
  // with, even if another file has taken its path since.
  absl::StatusOr<TensorFile> OpenSource(const std::string& path) const;
  bool quantized() const { return quantized_; }
  // This is null unless the session is quantised and trains.
  const FloatWeights* float_weights() const { return float_weights_.get(); }
  // Returns a number that is the same in every process, and distinguishes this session from others.
  int id() const { return id_; }

  const std::set<std::string>& dim_names() const { return dim_names_; }
  const DimSizes& fixed_dims() const { return fixed_dims_; }
  // Returns `dims` together with the dims that the session has fixed.
  absl::StatusOr<DimSizes> WithFixedDims(DimSizes dims) const;

  // Returns the program that the plan for `key` is scheduled from.
  absl::StatusOr<Program> ProgramFor(const PlanKey& key) const;
  // Returns the plan for `key`, from the cache if it can. Other threads keep running meanwhile.
  absl::StatusOr<std::shared_ptr<const Compiled>> CompileFor(const PlanKey& key);

  absl::Status CheckMemory(std::string_view what, const MemoryUsage& needed) const;

  void Log(LogLevel level, std::string_view message) const {
    if (log_) log_(level, message);
  }

 private:
  Engine(Program program, const SessionOptions& options, Target target, CompNodes comp_nodes,
         std::shared_ptr<ThreadPool> threads);

  static absl::StatusOr<std::shared_ptr<Engine>> Start(const Graph& graph, Program expanded,
                                                       Target target, const SessionOptions& options,
                                                       const std::string& unique_id,
                                                       ParamDigests& digests);
  absl::StatusOr<Scheduled> PlanFor(const PlanKey& key) const;
  absl::StatusOr<std::shared_ptr<const Compiled>> Load(const PlanKey& key, Scheduled scheduled);

  const int forks_;
  const Program program_;
  const std::set<std::string> dim_names_;
  const DimSizes fixed_dims_;
  const std::string checkpoint_;
  const Target target_;
  const CompNodes comp_nodes_;
  const std::shared_ptr<Coordinator> coordinator_;
  const int64_t cache_bytes_;
  const decltype(SessionOptions::log) log_;
  int id_ = 0;
  bool quantized_ = false;
  std::shared_ptr<const FloatWeights> float_weights_;
  std::map<std::string, absl::StatusOr<TensorFile>> sources_;
  ParamStore params_;
  PrepackedWeights prepacked_;
  const std::shared_ptr<ThreadPool> threads_;
  PlanCache plans_;
  ContextPool contexts_;
};

}  // namespace plait::internal
