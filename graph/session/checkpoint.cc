#include "plait/graph/session/checkpoint.h"

#include <filesystem>

#include "plait/graph/file/file_name.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/params/float_weights.h"
#include "plait/graph/params/saved_params.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Weights behind a symbolic link, as in a model cache, may be shared with other programs.
OnLink LinkRuleFor(const Engine& engine, const std::string& path, const SaveOptions& options) {
  std::error_code error;
  const bool shared =
      options.weights_only || std::filesystem::equivalent(path, engine.program().weights, error);
  return shared ? OnLink::kReplace : OnLink::kFollow;
}

absl::Status CheckDestination(const Engine& engine, const std::string& path,
                              const SaveOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckFileName(path, ".safetensors", LinkRuleFor(engine, path, options)));
  if (std::error_code error;
      !options.weights_only || !std::filesystem::equivalent(path, engine.checkpoint(), error)) {
    return absl::OkStatus();
  }
  const absl::StatusOr<TensorFile> old = TensorFile::Open(path);
  if (!old.ok() || !old->metadata().contains(kCheckpointKey)) return absl::OkStatus();
  return BadInput(path,
                  ": the session resumed from this checkpoint, and an export would lose its "
                  "optimiser's state; choose another name");
}

absl::Status SaveFile(const Engine& engine, const Program& program, const TensorMap& params,
                      const std::string& path, const SaveOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckDestination(engine, path, options));
  // A checkpoint has all that the weights had, and so can do without them.
  const std::string& source_path =
      options.weights_only || engine.checkpoint().empty() ? program.weights : engine.checkpoint();
  Metadata metadata = options.metadata;
  metadata[options.weights_only ? kWeightsKey : kCheckpointKey] = kSavedVersion;
  const auto with_source =
      [&](const absl::StatusOr<TensorFile>& source) -> absl::StatusOr<TensorMap> {
    ABSL_RETURN_IF_ERROR(source.status());
    // Plait's own metadata is true only of the file that it is in.
    for (const auto& entry : source->metadata()) {
      if (!entry.first.starts_with("plait.")) metadata.insert(entry);
    }
    return TensorsToSave(program, params, &*source, options.weights_only);
  };
  const auto alone = [&] { return TensorsToSave(program, params, nullptr, options.weights_only); };
  absl::StatusOr<TensorMap> tensors =
      source_path.empty() ? alone() : with_source(engine.OpenSource(source_path));
  if (absl::IsDataLoss(tensors.status())) {
    const std::string changed = absl::StrCat(tensors.status().message(), ", so ", path);
    tensors = with_source(TensorFile::Open(source_path));
    engine.Log(LogLevel::kWarning,
               changed + (tensors.ok() ? " has its unused tensors as they are now"
                                       : " lacks its unused tensors"));
    if (!tensors.ok()) tensors = alone();
  }
  ABSL_RETURN_IF_ERROR(tensors.status());
  return SaveSafetensors(path, *tensors, metadata, LinkRuleFor(engine, path, options));
}

// Holds the memory that a fetch uses, which must be leaked if its messages are abandoned.
struct ParamFetch {
  std::unique_ptr<RunContext> context;
  HostCopies copies;
  HostTensor tensor;
};

absl::Status BindParam(const Engine& engine, const Declaration& param, const DevicePieces& pieces,
                       ParamFetch& fetch) {
  const auto& [mesh, topology, threads, optimisations, max_memory] = engine.target();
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

absl::StatusOr<TensorMap> FetchParams(Engine& engine, LossScale* loss_scale) {
  const Program& program = engine.program();
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  Coordinator& coordinator = engine.coordinator();
  const auto lock = coordinator.Lock();
  const ParamStore::Snapshot snapshot(engine.params());
  if (loss_scale != nullptr) *loss_scale = snapshot.loss_scale();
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

absl::Status WriteParams(Engine& engine, const std::string& path, const Session::ParamWriter& write,
                         LossScale* loss_scale) {
  Coordinator& coordinator = engine.coordinator();
  const auto lock = coordinator.Lock();
  ABSL_ASSIGN_OR_RETURN(const TensorMap params, FetchParams(engine, loss_scale));
  const auto write_floats = [&]() -> absl::Status {
    if (!engine.quantized()) return write(engine.program(), params);
    const FloatWeights* floats = engine.float_weights();
    if (floats == nullptr) {
      return BadInput(path,
                      ": a quantised session that trains nothing has no float weights to save; to "
                      "store its quantised ones, import the graph (Quantize)");
    }
    ABSL_ASSIGN_OR_RETURN(const TensorMap restored, floats->Restore(engine.program(), params));
    return write(floats->original(), restored);
  };
  return coordinator.Agree(
      "saving params", coordinator.rank() == 0 ? CatchExceptions(write_floats) : absl::OkStatus());
}

absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options) {
  LossScale loss_scale;
  const auto write = [&](const Program& program, const TensorMap& params) {
    SaveOptions noted = options;
    if (!options.weights_only) loss_scale.SaveTo(noted.metadata);
    return SaveFile(engine, program, params, path, noted);
  };
  return WriteParams(engine, path, write, &loss_scale);
}

}  // namespace plait::internal
