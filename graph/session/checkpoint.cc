#include "plait/graph/session/checkpoint.h"

#include <filesystem>
#include <optional>

#include "plait/comm/process/process_group.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/params/weights.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Of `params`, those that the weights have or that are trained; with no weights, all but the
// optimisers' state. A key that params share gets a trained one, and the rest keep their names.
absl::StatusOr<TensorMap> WeightsAmong(const TensorMap& params, const Program& program,
                                       const TensorFile* weights) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  std::vector<bool> trained(names.size());
  for (const Program::Update& update : program.updates) trained[update.param] = true;
  TensorMap kept;
  for (const bool owners : {true, false}) {
    for (int i = 0; i < program.own_params(); ++i) {
      const std::string& key = program.params.declared[i].key;
      if (!trained[i] || (names[i] == key) != owners) continue;
      kept.emplace(kept.contains(key) ? names[i] : key, params.at(names[i]));
    }
  }
  for (int i = 0; i < program.own_params(); ++i) {
    if (weights == nullptr || weights->Has(names[i])) kept.emplace(names[i], params.at(names[i]));
  }
  return kept;
}

absl::Status WriteParams(const Engine& engine, TensorMap params, const std::string& path,
                         const SaveOptions& options) {
  const Program& program = engine.program();
  // A checkpoint has all that the weights had, and so can do without them.
  const std::string& source =
      options.weights_only || engine.checkpoint().empty() ? program.weights : engine.checkpoint();
  std::optional<TensorFile> weights;
  if (!source.empty()) {
    ABSL_ASSIGN_OR_RETURN(weights, engine.OpenSource(source));
  }
  if (options.weights_only) {
    ABSL_ASSIGN_OR_RETURN(params, WeightsAmong(params, program, weights ? &*weights : nullptr));
  }
  Metadata metadata = options.metadata;
  metadata[options.weights_only ? kWeightsKey : kCheckpointKey] = kSavedVersion;
  if (weights) {
    absl::StatusOr<TensorMap> all = WithStoredTensors(params, *weights);
    if (absl::IsDataLoss(all.status()) && !options.weights_only) {
      engine.Log(LogLevel::kWarning,
                 absl::StrCat(all.status().message(), ", so ", path, " lacks its unused tensors"));
    } else {
      ABSL_ASSIGN_OR_RETURN(params, std::move(all));
    }
    // What Plait has noted there is true of that file only.
    for (const auto& entry : weights->metadata()) {
      if (!entry.first.starts_with("plait.")) metadata.insert(entry);
    }
  }
  // Weights that are themselves a checkpoint have an optimiser's state, which is stale by now.
  for (int i = program.own_params(); options.weights_only && i < Count(program.params.vars); ++i) {
    params.erase(program.params.declared[i].key);
  }
  // Weights at the far end of a link, as in a model cache, are not this program's alone.
  std::error_code error;
  const bool shared =
      options.weights_only || std::filesystem::equivalent(path, program.weights, error);
  return SaveSafetensors(path, params, metadata, shared ? OnLink::kReplace : OnLink::kFollow);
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
  const ParamStore::Snapshot snapshot(engine.params());
  TensorMap wholes;
  for (int i = 0; const Declaration& param : program.params.declared) {
    const Port port{
        param.name, param.dtype,
        *Distribution::Resolve(param.placement, engine.mesh(), *ShapeOf(param.shape, {}))};
    const absl::StatusOr<OutputBuffers> buffers = RoomFor(port, engine.mesh());
    // Other processes have gone on to fetch it.
    if (!buffers.ok()) return engine.Agree(Phase::kFetching, buffers.status());
    std::vector<std::byte*> addresses;
    for (const Memory& piece : snapshot.params()[i]) addresses.push_back(piece.get());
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
    status = CatchExceptions([&] { return WriteParams(engine, std::move(params), path, options); });
  }
  return engine.Agree(Phase::kAgreeing, status);
}

}  // namespace plait::internal
