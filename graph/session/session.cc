#include "plait/graph/session/session.h"

#include <utility>

#include "plait/graph/session/binding.h"
#include "plait/runtime/status.h"

namespace plait {

using internal::Guarded;

BoundRun::BoundRun(std::unique_ptr<internal::Binding> binding) : binding_(std::move(binding)) {}
BoundRun::BoundRun(BoundRun&&) noexcept = default;
BoundRun& BoundRun::operator=(BoundRun&&) noexcept = default;
BoundRun::~BoundRun() = default;

absl::Status BoundRun::Run(const RunOptions& options) { return binding_->Run(options); }

absl::StatusOr<TensorMap> BoundRun::Outputs() {
  return Guarded([&] { return binding_->Outputs(); });
}

absl::StatusOr<BoundRun> Session::Bind(const TensorMap& inputs) const {
  return Guarded([&]() -> absl::StatusOr<BoundRun> {
    auto binding = std::make_unique<internal::Binding>(engine_);
    ABSL_RETURN_IF_ERROR(binding->Bind(inputs));
    return BoundRun(std::move(binding));
  });
}

absl::StatusOr<TensorMap> Session::Run(const TensorMap& inputs, const RunOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(BoundRun run, Bind(inputs));
  ABSL_RETURN_IF_ERROR(run.Run(options));
  return run.Outputs();
}

absl::StatusOr<Session> Compile(const Graph& graph, const SessionOptions& options) {
  return Guarded([&]() -> absl::StatusOr<Session> {
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<internal::Engine> engine,
                          internal::Engine::Create(graph.program(), options));
    return Session(std::move(engine));
  });
}

}  // namespace plait
