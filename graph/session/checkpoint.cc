#include "plait/graph/session/checkpoint.h"

#include <filesystem>
#include <optional>

#include "plait/graph/ir/dims.h"
#include "plait/graph/params/weights.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Returns the `params` that the weights file has or that are trained; with no file, all but the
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
    // Plait's own metadata is true only of the file that it is in.
    for (const auto& entry : weights->metadata()) {
      if (!entry.first.starts_with("plait.")) metadata.insert(entry);
    }
  }
  // Weights that are themselves a checkpoint have an optimiser's state, which is stale by now.
  for (int i = program.own_params(); options.weights_only && i < Count(program.params.vars); ++i) {
    params.erase(program.params.declared[i].key);
  }
  // Weights behind a symbolic link, as in a model cache, may be shared with other programs.
  std::error_code error;
  const bool shared =
      options.weights_only || std::filesystem::equivalent(path, program.weights, error);
  return SaveSafetensors(path, params, metadata, shared ? OnLink::kReplace : OnLink::kFollow);
}

// Holds the memory that a fetch uses, which must be leaked if its messages are abandoned.
struct ParamFetch {
  std::unique_ptr<RunContext> context;
  HostCopies copies;
  HostTensor tensor;
};

absl::Status BindParam(const Engine& engine, const Declaration& param, const DevicePieces& pieces,
                       ParamFetch& fetch) {
  const auto& [mesh, topology, threads, optimisations] = engine.target();
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ShapeOf(param.shape, {}));
  ABSL_ASSIGN_OR_RETURN(const Tensor whole, Tensor::Allocate(param.dtype, shape));
  ABSL_ASSIGN_OR_RETURN(const Distribution distribution,
                        Distribution::Resolve(param.placement, mesh, shape));
  ABSL_ASSIGN_OR_RETURN(fetch.copies, HostCopies::Fetch({param.name + " (param)", whole.layout(),
                                                         param.dtype, distribution, mesh, topology,
                                                         threads, /*allow_in_place=*/false}));
  ABSL_RETURN_IF_ERROR(fetch.copies.Prepare(engine.comp_nodes()));
  fetch.context->Recycle();
  const auto piece = [&](int position, int64_t /*bytes*/) { return pieces[position]; };
  ABSL_ASSIGN_OR_RETURN(fetch.tensor, HostTensor::Bind(fetch.copies, whole, *fetch.context, piece));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorMap> FetchParams(Engine& engine) {
  const Program& program = engine.program();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  Coordinator& coordinator = engine.coordinator();
  const auto lock = coordinator.Lock();
  const ParamStore::Snapshot snapshot(engine.params());
  const auto fetch = std::make_shared<ParamFetch>(engine.contexts().New());
  TensorMap wholes;
  for (int i = 0; i < Count(names); ++i) {
    const Declaration& param = program.params.declared[i];
    const absl::Status bound = BindParam(engine, param, snapshot.params()[i], *fetch);
    ABSL_RETURN_IF_ERROR(coordinator.Compare("fetching a tensor", bound, [&] {
      return Fingerprint{
          {"what they fetch", absl::StrCat(param.name, " of session ", engine.id())}};
    }));
    const absl::Status fetched = fetch->tensor.Copy(*fetch->context);
    if (coordinator.abandoned_messages()) LeakOnPurpose(fetch);
    ABSL_RETURN_IF_ERROR(fetched);
    wholes[names[i]] = fetch->tensor.whole();
  }
  return wholes;
}

absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options) {
  Coordinator& coordinator = engine.coordinator();
  const auto lock = coordinator.Lock();
  ABSL_ASSIGN_OR_RETURN(TensorMap params, FetchParams(engine));
  absl::Status status;
  if (coordinator.rank() == 0) {
    status = CatchExceptions([&] { return WriteParams(engine, std::move(params), path, options); });
  }
  return coordinator.Agree("saving params", status);
}

}  // namespace plait::internal
