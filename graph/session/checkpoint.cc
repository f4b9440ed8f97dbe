#include "plait/graph/session/checkpoint.h"

#include "plait/graph/dims.h"
#include "plait/graph/session/weights.h"
#include "plait/runtime/processes/group.h"
#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

absl::Status WriteParams(const Engine& engine, TensorMap params, const std::string& path,
                         const SaveOptions& options) {
  const std::string& own = engine.program().weights;
  if (own.empty() && options.weights_only) {
    return BadInput("the graph names no weights file, so nothing says which params are weights");
  }
  // A checkpoint has all that the weights had, and so can do without them.
  const std::string& source =
      options.weights_only || engine.checkpoint().empty() ? own : engine.checkpoint();
  Metadata metadata = options.metadata;
  if (!source.empty()) {
    ABSL_ASSIGN_OR_RETURN(const TensorFile weights, TensorFile::Open(source));
    if (options.weights_only) {
      std::erase_if(params, [&](const auto& param) { return !weights.Has(param.first); });
    }
    ABSL_ASSIGN_OR_RETURN(params, WithStoredTensors(std::move(params), weights));
    metadata.insert(weights.metadata().begin(), weights.metadata().end());
  }
  return SaveSafetensors(path, params, metadata);
}

}  // namespace

absl::StatusOr<TensorMap> FetchParams(Engine& engine) {
  const Program& program = engine.program();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  const auto turn = engine.TakeTurn();
  const ParamStore::Reading reading(engine.params());
  TensorMap wholes;
  for (int i = 0; const Declaration& param : program.params.declared) {
    const Shape shape = *ShapeOf(param.shape, {});
    const Port port{param.name, param.dtype,
                    *Distribution::Resolve(param.placement, engine.mesh(), shape)};
    ABSL_ASSIGN_OR_RETURN(const Tensor whole, Tensor::Allocate(param.dtype, shape));
    ABSL_ASSIGN_OR_RETURN(const auto buffers, OutputBuffers::For(whole, port, engine.mesh()));
    std::vector<std::byte*> addresses;
    for (const Memory& piece : reading.params()[i]) addresses.push_back(piece.get());
    ABSL_RETURN_IF_ERROR(
        buffers.Fetching(port, engine.mesh(), engine.comp_nodes(), addresses).Run());
    wholes[names[i++]] = whole;
  }
  return wholes;
}

absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options) {
  const auto turn = engine.TakeTurn();
  ABSL_ASSIGN_OR_RETURN(TensorMap params, FetchParams(engine));
  ProcessGroup* group = engine.comp_nodes().group.get();
  absl::Status status;
  if (group == nullptr || group->rank() == 0) {
    status = Guarded([&] { return WriteParams(engine, std::move(params), path, options); });
  }
  return group == nullptr ? status : group->Agree(Topic::kAgreeing, status);
}

}  // namespace plait::internal
