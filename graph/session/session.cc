#include "plait/graph/session/session.h"

#include <cstring>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/session/binding.h"
#include "plait/graph/session/checkpoint.h"
#include "plait/runtime/base/status.h"

namespace plait {
namespace {

using internal::Engine;

template <class Body>
auto InThisProcess(const Engine& engine, const Body& body) -> decltype(body()) {
  if (!engine.inherited()) return internal::CatchExceptions(body);
  return internal::InheritedError();
}

absl::StatusOr<TensorRefs> ZerosFor(Engine& engine, const DimSizes& dims, bool updates) {
  ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, engine.WithFixedDims(dims));
  // Planning comes first, since it refuses sizes that would not fit.
  ABSL_RETURN_IF_ERROR(engine.CompileFor({.sizes = sizes, .updates = updates}).status());
  TensorRefs zeros;
  for (const Declaration& input : engine.program().inputs.declared) {
    ABSL_ASSIGN_OR_RETURN(const Shape shape, internal::ShapeOf(input.shape, sizes));
    ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Tensor::Allocate(input.dtype, shape));
    std::memset(tensor.data(), 0, tensor.layout().bytes());
    zeros[input.name] = tensor;
  }
  return zeros;
}

}  // namespace

void BoundRun::Release::operator()(internal::Binding* binding) const {
  if (binding->engine().inherited()) return;
  std::unique_ptr<internal::Binding> owned(binding);
  if (binding->engine().coordinator().abandoned_messages()) {
    internal::LeakOnPurpose(std::move(owned));
  }
}

absl::Status BoundRun::Run(const RunOptions& options) {
  return InThisProcess(binding_->engine(), [&] { return binding_->Run(options); });
}

absl::Status BoundRun::Start(RunOptions options, std::function<void(const absl::Status&)> on_done) {
  return InThisProcess(binding_->engine(),
                       [&] { return binding_->Start(std::move(options), std::move(on_done)); });
}

absl::Status BoundRun::Enqueue(std::span<const GpuStream> streams) {
  return InThisProcess(binding_->engine(), [&] { return binding_->Enqueue(streams); });
}

absl::Status BoundRun::Wait(const RunOptions& options) {
  return InThisProcess(binding_->engine(), [&] { return binding_->Wait(options); });
}

absl::StatusOr<TensorMap> BoundRun::Outputs() {
  return InThisProcess(binding_->engine(), [&] { return binding_->Outputs(); });
}

absl::StatusOr<Tensor> BoundRun::Output(std::string_view name) {
  return InThisProcess(binding_->engine(), [&] { return binding_->Output(name); });
}

absl::StatusOr<std::vector<Tensor>> BoundRun::OwnPieces(std::string_view name) {
  return InThisProcess(binding_->engine(), [&] { return binding_->OwnPieces(name); });
}

const std::vector<Declaration>& Session::inputs() const {
  return engine_->program().inputs.declared;
}

const std::vector<Declaration>& Session::states() const {
  return engine_->program().states.declared;
}

std::set<std::string> Session::dim_names() const { return engine_->dim_names(); }

std::vector<Declaration> Session::output_types() const {
  std::vector<Declaration> types;
  for (const auto& [name, id] : engine_->program().outputs) {
    const internal::VarNode& var = engine_->program().vars[id];
    types.push_back({name, var.dtype, internal::DimsOf(*var.symbolic_shape)});
  }
  return types;
}

std::vector<std::string> Session::outputs() const { return engine_->program().OutputNames(); }

absl::StatusOr<BoundRun> Session::NewRun(TensorRefs inputs, const TensorRefs* outputs,
                                         const DimSizes& dims, const State& state,
                                         bool warm_up) const {
  using enum internal::Binding::Updates;
  return InThisProcess(*engine_, [&]() -> absl::StatusOr<BoundRun> {
    BoundRun run;
    run.binding_.reset(new internal::Binding(engine_, state.memory_));
    ABSL_RETURN_IF_ERROR(run.binding_->Bind(std::move(inputs), outputs, dims,
                                            read_only_ ? kLeftOut
                                            : warm_up  ? kDiscarded
                                                       : kApplied));
    return run;
  });
}

absl::StatusOr<BoundRun> Session::Bind(const TensorMap& inputs) const {
  return internal::CatchExceptions(
      [&] { return NewRun({inputs.begin(), inputs.end()}, nullptr, {}); });
}

absl::StatusOr<BoundRun> Session::Bind(const TensorRefs& inputs, const TensorRefs& outputs,
                                       const DimSizes& dims, const State& state) const {
  return NewRun(inputs, &outputs, dims, state);
}

absl::StatusOr<State> Session::NewState(const DimSizes& dims) const {
  return InThisProcess(*engine_, [&]() -> absl::StatusOr<State> {
    State state;
    const absl::Status status = internal::CatchExceptions([&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, engine_->WithFixedDims(dims));
      ABSL_ASSIGN_OR_RETURN(state.memory_, internal::StateMemory::Allocate(engine_, sizes));
      return absl::OkStatus();
    });
    const auto lock = engine_->coordinator().Lock();
    ABSL_RETURN_IF_ERROR(engine_->coordinator().Agree("making a state", status));
    return state;
  });
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs, const RunOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(BoundRun run, Bind(inputs));
  ABSL_RETURN_IF_ERROR(run.Run(options));
  return run.Outputs();
}

absl::StatusOr<PlanReport> Session::Explain(const DimSizes& dims, Listings listings) const {
  return internal::CatchExceptions([&]() -> absl::StatusOr<PlanReport> {
    ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, engine_->WithFixedDims(dims));
    internal::Program program = engine_->program();
    program.applies_updates = updates();
    return Report(program, engine_->target(), sizes, listings);
  });
}

absl::Status Session::WarmUp(const DimSizes& dims) const {
  return InThisProcess(*engine_, [&]() -> absl::Status {
    const auto zeros =
        internal::CatchExceptions([&] { return ZerosFor(*engine_, dims, updates()); });
    // Other processes have gone on to bind their inputs, so they must be told there.
    if (!zeros.ok()) {
      const auto lock = engine_->coordinator().Lock();
      return engine_->coordinator().Agree(internal::kBindingInputs, zeros.status());
    }
    ABSL_ASSIGN_OR_RETURN(BoundRun run, NewRun(*zeros, nullptr, dims, {}, /*warm_up=*/true));
    // A step on zeros may fail to be finite, which says nothing about a step on real data.
    const absl::Status status = run.Run();
    return absl::IsAborted(status) ? absl::OkStatus() : status;
  });
}

CacheStats Session::cache_stats() const {
  if (engine_->inherited()) return {};
  return {engine_->plans().count(), engine_->plans().bytes() + engine_->contexts().idle_bytes()};
}

bool Session::updates() const { return !read_only_ && !engine_->program().updates.empty(); }

Session Session::WithoutUpdates() const {
  Session reader = *this;
  reader.read_only_ = true;
  return reader;
}

absl::StatusOr<TensorMap> Session::Params() const {
  return InThisProcess(*engine_, [&] { return FetchParams(*engine_); });
}

absl::Status Session::Save(const std::string& path, const SaveOptions& options) const {
  return InThisProcess(*engine_, [&] { return SaveParams(*engine_, path, options); });
}

absl::Status Session::WriteParams(const std::string& path, const ParamWriter& write) const {
  return InThisProcess(*engine_, [&] { return internal::WriteParams(*engine_, path, write); });
}

absl::StatusOr<Session> Compile(const Graph& graph, const SessionOptions& options) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<Session> {
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Engine> engine, Engine::Create(graph, options));
    return Session(std::move(engine));
  });
}

}  // namespace plait
