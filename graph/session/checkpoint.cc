#include "plait/graph/session/checkpoint.h"

#include "plait/graph/dims.h"
#include "plait/graph/session/weights.h"
#include "plait/runtime/processes/group.h"
#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

// Under a key that several params share goes the one that is trained.
absl::Status KeepWeights(const Engine& engine, const TensorFile& weights, TensorMap& params) {
  const Program& program = engine.program();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  TensorMap trained;
  for (const Program::Update& update : program.updates) {
    const Declaration& param = program.params.declared[update.param];
    if (trained.emplace(param.key, params.at(names[update.param])).second) continue;
    engine.Log(LogLevel::kWarning,
               absl::StrCat(param.name, " (param) is left out of the weights, since another ",
                            "param that is trained has the key \"", param.key, "\""));
  }
  for (const auto& [key, tensor] : trained) params[key] = tensor;
  std::erase_if(params, [&](const auto& param) { return !weights.Has(param.first); });
  return absl::OkStatus();
}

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
  if (!options.weights_only) metadata[kCheckpointKey] = kCheckpointVersion;
  if (!source.empty()) {
    ABSL_ASSIGN_OR_RETURN(const TensorFile weights, engine.OpenSource(source));
    if (options.weights_only) ABSL_RETURN_IF_ERROR(KeepWeights(engine, weights, params));
    ABSL_ASSIGN_OR_RETURN(params, WithStoredTensors(std::move(params), weights));
    // What Plait has noted there is true of that file only.
    for (const auto& entry : weights.metadata()) {
      if (!entry.first.starts_with("plait.")) metadata.insert(entry);
    }
  }
  return SaveSafetensors(path, params, metadata);
}

absl::StatusOr<OutputBuffers> RoomFor(const Port& port, const Mesh& mesh) {
  ABSL_ASSIGN_OR_RETURN(const Tensor whole,
                        Tensor::Allocate(port.dtype, port.distribution.shape()));
  return OutputBuffers::For(whole, port, mesh);
}

}  // namespace

absl::StatusOr<TensorMap> FetchParams(Engine& engine) {
  const Program& program = engine.program();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  const auto turn = engine.TakeTurn();
  const ParamStore::Reading reading(engine.params());
  TensorMap wholes;
  for (int i = 0; const Declaration& param : program.params.declared) {
    const Port port{
        param.name, param.dtype,
        *Distribution::Resolve(param.placement, engine.mesh(), *ShapeOf(param.shape, {}))};
    const absl::StatusOr<OutputBuffers> buffers = RoomFor(port, engine.mesh());
    // Other processes have gone on to fetch it.
    if (!buffers.ok()) return engine.Agree(Topic::kFetching, buffers.status());
    std::vector<std::byte*> addresses;
    for (const Memory& piece : reading.params()[i]) addresses.push_back(piece.get());
    ABSL_RETURN_IF_ERROR(
        buffers->Fetching(port, engine.mesh(), engine.comp_nodes(), addresses).Run());
    wholes[names[i++]] = buffers->whole();
  }
  return wholes;
}

absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options) {
  const auto turn = engine.TakeTurn();
  ABSL_ASSIGN_OR_RETURN(TensorMap params, FetchParams(engine));
  const ProcessGroup* group = engine.comp_nodes().group.get();
  absl::Status status;
  if (group == nullptr || group->rank() == 0) {
    status = Guarded([&] { return WriteParams(engine, std::move(params), path, options); });
  }
  return engine.Agree(Topic::kAgreeing, status);
}

}  // namespace plait::internal
