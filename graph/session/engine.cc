#include "plait/graph/session/engine.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/param_patterns.h"
#include "plait/graph/params/float_weights.h"
#include "plait/graph/params/quantize.h"
#include "plait/graph/params/weights.h"
#include "plait/graph/session/fingerprint.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

int64_t CacheBytes(const SessionOptions& options, const Topology& topology) {
  if (options.cache_bytes) return *options.cache_bytes;
  int64_t least = options.max_memory > 0 ? options.max_memory : std::numeric_limits<int64_t>::max();
  for (int comp_node = 0; comp_node < topology.size(); ++comp_node) {
    if (!topology.IsLocal(comp_node)) continue;
    least = std::min(least, Describe(topology.devices[comp_node])->memory_bytes);
  }
  return least / 2;
}

// Plans are small beside arenas.
int64_t ShareForPlans(int64_t cache_bytes) { return cache_bytes / 8; }

// The count is limited too, since kernels hold generated code whose size is not known.
constexpr int kMostPlans = 256;

absl::StatusOr<LossScale> LossScaleOf(const std::string& checkpoint) {
  if (checkpoint.empty()) return LossScale();
  ABSL_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(checkpoint));
  return Annotate(checkpoint, LossScale::From(file.metadata()));
}

}  // namespace

absl::Status InheritedError() {
  return absl::FailedPreconditionError(
      "a session does not survive a fork; compile the graph again in the child");
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::Create(const Graph& graph,
                                                       const SessionOptions& options) {
  const absl::StatusOr<Program> program =
      CatchExceptions([&] { return QuantizedProgram(graph, options); });
  absl::StatusOr<Target> target = program.ok() ? Target::For(*program, options) : program.status();
  absl::StatusOr<Program> expanded = CatchExceptions([&]() -> absl::StatusOr<Program> {
    ABSL_RETURN_IF_ERROR(target.status());
    ABSL_ASSIGN_OR_RETURN(Program configured, Configure(*program, options));
    return ExpandOptimisers(std::move(configured));
  });
  const std::shared_ptr<Coordinator> coordinator = Coordinator::For(options.processes);
  const auto lock = coordinator->Lock();
  ABSL_RETURN_IF_ERROR(coordinator->Compare("compiling a graph", expanded.status(), [&] {
    return FingerprintOf(*program, *target, options);
  }));
  ABSL_ASSIGN_OR_RETURN(const std::string unique_id, ShareNcclId(target->topology, *coordinator));
  ParamDigests digests;
  absl::StatusOr<std::shared_ptr<Engine>> engine = CatchExceptions([&] {
    return Start(graph, *std::move(expanded), *std::move(target), options, unique_id, digests);
  });
  ABSL_RETURN_IF_ERROR(coordinator->Agree("loading params", engine.status()));
  ABSL_RETURN_IF_ERROR(digests.Compare(*coordinator, (*engine)->program_.params.declared));
  (*engine)->id_ = coordinator->NewId();
  return engine;
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::Start(const Graph& graph, Program expanded,
                                                      Target target, const SessionOptions& options,
                                                      const std::string& unique_id,
                                                      ParamDigests& digests) {
  ABSL_ASSIGN_OR_RETURN(CompNodes comp_nodes, OpenCompNodes(target.topology, options, unique_id));
  target.topology = comp_nodes.topology;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<ThreadPool> threads,
                        options.shared_threads.value_or(SharedThreads(target.threads)).Pool());
  std::shared_ptr<Engine> engine(new Engine(std::move(expanded), options, std::move(target),
                                            std::move(comp_nodes), std::move(threads)),
                                 [](const Engine* ended) {
                                   if (!ended->inherited()) delete ended;
                                 });
  const Program& program = engine->program_;
  const PlanKey fixed{.sizes = options.dims, .updates = !program.updates.empty()};
  // Planning finds mistakes sooner than the params can be read.
  std::optional<Scheduled> first;
  if (engine->dim_names_.size() == options.dims.size()) {
    ABSL_ASSIGN_OR_RETURN(first, engine->PlanFor(fixed));
  }
  ABSL_ASSIGN_OR_RETURN(const MemoryUsage params, MemoryUsageOfParams(program, engine->target_));
  ABSL_RETURN_IF_ERROR(engine->CheckMemory("the params need", params));
  engine->quantized_ = options.quantize != Quantization::kNone;
  ABSL_ASSIGN_OR_RETURN(const Program original,
                        engine->quantized_ ? ExpandOptimisers(graph.program()) : Program());
  if (!original.updates.empty()) {
    ABSL_ASSIGN_OR_RETURN(engine->float_weights_, FloatWeights::Open(original, options));
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<DevicePieces> loaded,
                        LoadParams(program, engine->quantized_ ? original : program,
                                   engine->target_, *engine->contexts_.New(), options, digests));
  ABSL_ASSIGN_OR_RETURN(const LossScale loss_scale, LossScaleOf(options.checkpoint));
  engine->params_.Load(std::move(loaded), loss_scale);
  for (const std::string& path : {program.weights, options.checkpoint}) {
    if (fixed.updates && !path.empty()) engine->sources_.emplace(path, TensorFile::Open(path));
  }
  engine->Log(LogLevel::kInfo, absl::StrCat("loaded ", FormatBytes(Total(params)), " of params"));
  if (const std::string trained = DescribeTraining(graph); !trained.empty()) {
    engine->Log(LogLevel::kInfo, trained);
  }
  if (first) ABSL_RETURN_IF_ERROR(engine->Load(fixed, *std::move(first)).status());
  return engine;
}

Engine::Engine(Program program, const SessionOptions& options, Target target, CompNodes comp_nodes,
               std::shared_ptr<ThreadPool> threads)
    : forks_(Forks()),
      program_(std::move(program)),
      dim_names_(DimNames(program_)),
      fixed_dims_(options.dims),
      checkpoint_(options.checkpoint),
      target_(std::move(target)),
      comp_nodes_(std::move(comp_nodes)),
      coordinator_(Coordinator::For(options.processes)),
      cache_bytes_(CacheBytes(options, target_.topology)),
      log_(options.log),
      threads_(std::move(threads)),
      plans_(ShareForPlans(cache_bytes_), kMostPlans),
      contexts_(comp_nodes_, *threads_, *coordinator_, cache_bytes_ - ShareForPlans(cache_bytes_)) {
}

bool Engine::inherited() const { return Forks() != forks_; }

absl::StatusOr<TensorFile> Engine::OpenSource(const std::string& path) const {
  const auto held = sources_.find(path);
  return held == sources_.end() ? TensorFile::Open(path) : held->second;
}

absl::StatusOr<DimSizes> Engine::WithFixedDims(DimSizes dims) const {
  // The full check walks the whole program, which is too slow for every run.
  const auto valid = [&](const auto& dim) {
    return dim_names_.contains(dim.first) && dim.second >= 0;
  };
  if (!std::ranges::all_of(dims, valid)) ABSL_RETURN_IF_ERROR(CheckDimNames(program_, dims));
  for (const auto& [name, size] : fixed_dims_) {
    const int64_t asked = dims.try_emplace(name, size).first->second;
    if (asked != size) return BadInput("dim \"", name, "\" is fixed at ", size, ", not ", asked);
  }
  return dims;
}

absl::Status Engine::CheckMemory(std::string_view what, const MemoryUsage& needed) const {
  for (const auto& [device, bytes] : needed) {
    if (bytes == 0) continue;  // The device may be another process's.
    ABSL_ASSIGN_OR_RETURN(const DeviceInfo info, Describe(device));
    // The host holds the whole inputs and outputs even if it is not one of the session's devices.
    const bool bounded =
        target_.max_memory > 0 && std::ranges::count(target_.topology.devices, device) > 0;
    const int64_t limit = bounded ? target_.max_memory : info.memory_bytes;
    if (bytes <= limit) continue;
    return PastLimit(what, " ", FormatBytes(bytes), " on ", info.name,
                     ", past the memory limit of ", FormatBytes(limit),
                     " (SessionOptions::max_memory)");
  }
  return absl::OkStatus();
}

absl::StatusOr<Program> Engine::ProgramFor(const PlanKey& key) const {
  Program program = program_;
  if (const auto& wanted = key.layouts.outputs) {
    std::erase_if(program.outputs,
                  [&](const Program::Output& output) { return !wanted->contains(output.name); });
  }
  program.applies_updates = key.updates;
  for (const VarId input : program.inputs.vars) {
    const auto fed = key.layouts.inputs.find(program.vars[input].name);
    if (fed == key.layouts.inputs.end()) continue;
    if (const auto& sharding = fed->second.sharding) program.fed_as[input] = *sharding;
  }
  return Prepare(std::move(program), key.sizes, mesh(), target_.optimisations);
}

absl::StatusOr<Scheduled> Engine::PlanFor(const PlanKey& key) const {
  const auto start = std::chrono::steady_clock::now();
  ABSL_ASSIGN_OR_RETURN(const Program program, ProgramFor(key));
  Optimisations optimisations = target_.optimisations;
  const auto schedule = [&] {
    return Schedule(program, mesh(), target_.topology, target_.threads, key.layouts, optimisations);
  };
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled, schedule());
  MemoryUsage usage = MemoryUsageOf(scheduled, mesh());
  if (!CheckMemory("", usage).ok()) {
    optimisations.spend_memory = false;
    ABSL_ASSIGN_OR_RETURN(scheduled, schedule());
    usage = MemoryUsageOf(scheduled, mesh());
    ABSL_RETURN_IF_ERROR(CheckMemory("a run needs", usage));
    Log(LogLevel::kWarning,
        "there is no room for a packed copy of the weights or for kept logits, so runs will be "
        "slower");
  }

  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  Log(LogLevel::kInfo, absl::StrCat("planned a run of ", FormatBytes(Total(usage)), " for {",
                                    absl::StrJoin(key.sizes, ", ", absl::PairFormatter("=")),
                                    "} in ", took.count(), " ms"));
  return scheduled;
}

absl::StatusOr<std::shared_ptr<const Compiled>> Engine::Load(const PlanKey& key,
                                                             Scheduled scheduled) {
  const ParamStore::Snapshot snapshot(params_);
  ABSL_RETURN_IF_ERROR(prepacked_.Supply(scheduled, snapshot.params(), *threads_));
  auto compiled = std::make_shared<Compiled>();
  compiled->weights = AddressesOfWeights(scheduled, snapshot.params());
  compiled->ports = std::move(scheduled.ports);
  for (std::vector<Port>* ports : {&compiled->ports.inputs, &compiled->ports.outputs}) {
    for (Port& port : *ports) {
      if (port.host) ABSL_RETURN_IF_ERROR(port.host->Prepare(comp_nodes_));
    }
  }
  ABSL_ASSIGN_OR_RETURN(compiled->executable,
                        Executable::Create(std::move(scheduled.plan), comp_nodes_));
  plans_.Add(key, compiled, BytesOf(*compiled));
  return compiled;
}

absl::StatusOr<std::shared_ptr<const Compiled>> Engine::CompileFor(const PlanKey& key) {
  if (std::shared_ptr<const Compiled> found = plans_.Find(key)) return found;
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled, PlanFor(key));
  return Load(key, std::move(scheduled));
}

}  // namespace plait::internal
