#include "plait/graph/session/engine.h"

#include <algorithm>
#include <limits>

#include "plait/graph/dims.h"
#include "plait/graph/session/weights.h"
#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

// Adds up sizes without overflowing: a graph may ask for any amount.
class ByteCount {
 public:
  void Add(int64_t bytes) {
    if (__builtin_add_overflow(total_, bytes, &total_)) {
      total_ = std::numeric_limits<int64_t>::max();
    }
  }
  void Add(DType dtype, const Shape& shape) { Add(ElementCount(shape) * SizeOf(dtype)); }
  int64_t total() const { return total_; }

 private:
  int64_t total_ = 0;
};

absl::StatusOr<CompNodes> OpenCompNodes(const std::vector<std::string>& devices, int positions) {
  if (Count(devices) > positions) {
    return BadInput(devices.size(), " devices are named, but the mesh has only ", positions,
                    " positions");
  }
  CompNodes comp_nodes;
  for (int position = 0; position < positions; ++position) {
    ABSL_ASSIGN_OR_RETURN(
        comp_nodes.emplace_back(),
        OpenCompNode(devices.empty() ? "cpu" : devices[position % devices.size()]));
  }
  return comp_nodes;
}

}  // namespace

int64_t MemoryBytes(const Scheduled& scheduled, const Mesh& mesh) {
  ByteCount bytes;
  for (const int64_t arena : scheduled.plan.arena_bytes) bytes.Add(arena);
  for (const Plan::Constant& constant : scheduled.plan.constants) {
    bytes.Add(constant.value.layout().bytes());
  }
  for (const auto* ports : {&scheduled.ports.inputs, &scheduled.ports.params}) {
    for (const Port& port : *ports) bytes.Add(port.dtype, port.distribution.shape());
  }
  for (const Port& port : scheduled.ports.outputs) bytes.Add(OutputBuffers::Bytes(port, mesh));
  return bytes.total();
}

absl::StatusOr<Target> Target::For(const Program& program, const SessionOptions& options) {
  constexpr int kMaxThreads = 4096;
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  ABSL_RETURN_IF_ERROR(CheckDimNames(program, options.dims));
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return BadInput("cannot use ", options.threads, " threads (valid: 1 to ", kMaxThreads, ")");
  }
  if (options.max_memory < 0) return BadInput("max_memory cannot be ", options.max_memory);
  ABSL_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create(program.mesh));
  return Target{std::move(mesh), options.threads > 0 ? options.threads : DefaultThreads()};
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::Create(const Program& program,
                                                       const SessionOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Target target, Target::For(program, options));
  ABSL_ASSIGN_OR_RETURN(CompNodes comp_nodes, OpenCompNodes(options.devices, target.mesh.size()));
  auto engine =
      std::make_shared<Engine>(program, options, std::move(target), std::move(comp_nodes));
  if (DimNames(program).size() == options.dims.size()) {
    ABSL_RETURN_IF_ERROR(engine->CompileFor(options.dims).status());
  }
  ByteCount param_bytes;
  for (const Declaration& param : program.params.declared) {
    param_bytes.Add(param.dtype, *ShapeOf(param.shape, {}));
  }
  ABSL_RETURN_IF_ERROR(engine->CheckMemory("the params need", param_bytes.total()));
  ABSL_ASSIGN_OR_RETURN(engine->params_, LoadParams(program, engine->mesh(), options));
  return engine;
}

Engine::Engine(Program program, const SessionOptions& options, Target target, CompNodes comp_nodes)
    : program_(std::move(program)),
      fixed_dims_(options.dims),
      target_(std::move(target)),
      comp_nodes_(std::move(comp_nodes)),
      max_memory_(options.max_memory > 0 ? options.max_memory
                                         : comp_nodes_[0]->device().memory_bytes),
      pool_(target_.threads) {}

absl::Status Engine::CheckMemory(std::string_view what, int64_t bytes) const {
  if (bytes <= max_memory_) return absl::OkStatus();
  return PastLimit(what, " ", FormatBytes(bytes), " on ", comp_nodes_[0]->device().name,
                   ", past the memory limit of ", FormatBytes(max_memory_), " (--max-memory)");
}

absl::StatusOr<std::shared_ptr<const Compiled>> Engine::CompileFor(const DimSizes& sizes) {
  const auto cached = [&]() -> std::shared_ptr<const Compiled> {
    const auto found =
        std::ranges::find_if(plans_, [&](const auto& entry) { return entry.first == sizes; });
    if (found == plans_.end()) return nullptr;
    plans_.splice(plans_.begin(), plans_, found);
    return found->second;
  };
  std::unique_lock lock(mutex_);
  if (std::shared_ptr<const Compiled> found = cached()) return found;
  lock.unlock();

  ABSL_ASSIGN_OR_RETURN(const Program prepared, Prepare(program_, sizes, mesh()));
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled, Schedule(prepared, mesh(), target_.threads));
  ABSL_RETURN_IF_ERROR(CheckMemory("a run needs", MemoryBytes(scheduled, mesh())));
  auto compiled = std::make_shared<Compiled>(std::move(scheduled.ports));
  ABSL_ASSIGN_OR_RETURN(compiled->executable,
                        Executable::Create(std::move(scheduled.plan), comp_nodes_));

  lock.lock();
  if (std::shared_ptr<const Compiled> raced = cached()) return raced;
  plans_.emplace_front(sizes, compiled);
  if (plans_.size() > kMaxCachedPlans) plans_.pop_back();
  return compiled;
}

std::unique_ptr<RunContext> Engine::TakeContext() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) {
    idle_.reserve(++contexts_);  // So that returning it cannot fail.
    return std::make_unique<RunContext>(comp_nodes_, pool_);
  }
  std::unique_ptr<RunContext> context = std::move(idle_.back());
  idle_.pop_back();
  return context;
}

void Engine::ReturnContext(std::unique_ptr<RunContext> context) noexcept {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(context));
}

}  // namespace plait::internal
