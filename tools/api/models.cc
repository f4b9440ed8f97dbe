#include "plait/tools/api/models.h"

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "plait/graph/file/file_name.h"
#include "plait/graph/ir/program.h"
#include "plait/graph/params/saved_params.h"
#include "plait/graph/params/weights.h"
#include "plait/ops/onnx/export.h"
#include "plait/ops/onnx/import.h"
#include "plait/tools/api/checkpoint_places.h"
#include "plait/tools/api/load.h"

namespace plait {
namespace internal {
namespace {

// The session's params, as one of its models knows them.
class ModelExport {
 public:
  ModelExport(const Program& program, const TensorMap& params, const std::string& model)
      : program_(program),
        params_(params),
        model_(model),
        prefix_(model.empty() ? "" : model + ".") {}

  absl::Status Write(const std::string& path, const std::string& like) {
    ABSL_ASSIGN_OR_RETURN(saved_names_, SavedNames(program_));
    ABSL_ASSIGN_OR_RETURN(const std::string file, FindFile());
    ABSL_RETURN_IF_ERROR(CheckKeepsOriginals(path));
    const bool to_onnx = absl::EndsWithIgnoreCase(path, ".onnx");
    if (!to_onnx && like.empty()) return Save(path, AllParams(), {});
    if (to_onnx && !like.empty()) return BadInput("an ONNX model cannot be like a checkpoint");
    if (file.empty()) {
      return BadInput("the model was not loaded from a file, so it has no original");
    }
    ABSL_ASSIGN_OR_RETURN(const Graph original, Loader(GetBuiltins().operators).LoadModel(file));
    ABSL_ASSIGN_OR_RETURN(const TensorMap tuned, Annotate(file, TunedParams(original)));
    if (to_onnx) {
      if (onnx::IsModelFile(file)) return onnx::WriteModel(file, tuned, path);
      return BadInput(file, " is not an ONNX model; export its weights to a .safetensors file");
    }
    ABSL_ASSIGN_OR_RETURN(const TensorFile checkpoint, TensorFile::Open(like));
    if (std::error_code error; std::filesystem::equivalent(path, like, error)) {
      return BadInput("it would replace the original checkpoint; choose another name");
    }
    ABSL_ASSIGN_OR_RETURN(const TensorMap tensors,
                          PlaceInCheckpoint(original.program(), tuned, checkpoint, like, prefix_));
    Metadata metadata = checkpoint.metadata();
    std::erase_if(metadata, [](const auto& entry) { return entry.first.starts_with("plait."); });
    metadata.try_emplace("format", "pt");  // Transformers requires this if there is any metadata.
    return Save(path, tensors, std::move(metadata));
  }

 private:
  static absl::Status Save(const std::string& path, const TensorMap& tensors, Metadata metadata) {
    ABSL_RETURN_IF_ERROR(CheckFileName(path, ".safetensors", OnLink::kReplace));
    metadata[kWeightsKey] = kSavedVersion;
    return SaveSafetensors(path, tensors, metadata, OnLink::kReplace);
  }

  absl::StatusOr<std::string> FindFile() const {
    if (const auto found = program_.models.find(model_); found != program_.models.end()) {
      return found->second;
    }
    if (program_.models.empty()) {
      return BadInput("the graph is not from an ONNX file and has no `model` node, so its weights ",
                      "can be exported only as they are, to a .safetensors file");
    }
    if (model_.empty()) {
      return BadInput("say which model to export, such as ", program_.models.begin()->first);
    }
    const auto names = std::views::keys(program_.models);
    return UnknownName("model", model_, std::vector<std::string_view>(names.begin(), names.end()));
  }

  absl::Status CheckKeepsOriginals(const std::string& path) const {
    if (std::error_code error; !std::filesystem::exists(path, error)) return absl::OkStatus();
    for (const auto& [name, file] : program_.models) {
      if (file.empty() || onnx::IsModelFile(file)) continue;
      ABSL_ASSIGN_OR_RETURN(const Graph original, Loader(GetBuiltins().operators).LoadModel(file));
      if (std::error_code error; std::filesystem::equivalent(path, original.weights(), error)) {
        return BadInput("it would replace the original weights of ", name, "; choose another name");
      }
    }
    return absl::OkStatus();
  }

  TensorMap AllParams() const {
    TensorMap own;
    for (std::string_view name : std::span(saved_names_).first(program_.own_params())) {
      const auto param = params_.find(name);
      if (param != params_.end() && absl::ConsumePrefix(&name, prefix_)) {
        own.emplace(name, param->second);
      }
    }
    return own;
  }

  // A param is tuned if the graph trains it, or if other weights or a checkpoint have changed it.
  absl::StatusOr<TensorMap> TunedParams(const Graph& original) const {
    const std::map<std::string_view, int> indices = ParamIndices(program_);
    std::set<int> trained;
    for (const Program::Update& update : program_.updates) trained.insert(update.param);
    TensorMap tuned;
    for (const Declaration& param : original.params()) {
      const std::string name = prefix_ + param.name;
      if (std::ranges::count(program_.inputs.declared, name, &Declaration::name) > 0) continue;
      const auto index = indices.find(name);
      if (index == indices.end() || program_.params.declared[index->second].shape != param.shape) {
        return BadInput("it has the param ", param.name, ", which the graph lacks in that shape");
      }
      const auto now = params_.find(saved_names_[index->second]);
      if (now == params_.end()) continue;  // The session has warned that it cannot read it again.
      if (!trained.contains(index->second) && param.value) {
        ABSL_ASSIGN_OR_RETURN(const Tensor was, ValueOf(param, now->second.shape()));
        if (Restores(was, now->second)) continue;
      }
      tuned[param.name] = now->second;
    }
    return tuned;
  }

  const Program& program_;
  const TensorMap& params_;
  const std::string& model_;
  std::string prefix_;
  std::vector<std::string> saved_names_;
};

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<Var>> AddModel(Graph& graph, const std::string& file,
                                          const std::string& name, const std::vector<Var>& inputs) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<std::vector<Var>> {
    internal::Loader loader(internal::GetBuiltins().operators);
    ABSL_ASSIGN_OR_RETURN(const Graph model, loader.LoadModel(file));
    return internal::Annotate(file, AddModel(graph, model, name, inputs));
  });
}

absl::Status ExportModel(const Session& session, const std::string& path,
                         const ExportOptions& options) {
  if (options.model.empty() && options.like.empty() && !absl::EndsWithIgnoreCase(path, ".onnx")) {
    return session.Save(path, {.weights_only = true});
  }
  return session.WriteParams(path, [&](const internal::Program& program, const TensorMap& params) {
    const absl::Status status =
        internal::ModelExport(program, params, options.model).Write(path, options.like);
    return status.message().starts_with(path) ? status : internal::Annotate(path, status);
  });
}

}  // namespace plait
