#include "plait/tools/api/load.h"

#include <filesystem>

#include <absl/cleanup/cleanup.h>

#include "plait/graph/params/weights.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/onnx/import.h"

namespace plait::internal {

absl::StatusOr<Graph> Loader::Load(const std::string& path) {
  constexpr size_t kDeepest = 32;
  const auto read = [&]() -> absl::StatusOr<Graph> {
    for (const std::string& outer : open_) {
      std::error_code error;
      if (std::filesystem::equivalent(outer, path, error)) return BadInput("it contains itself");
    }
    if (open_.size() == kDeepest) return PastLimit("models are nested over ", kDeepest, " deep");
    open_.push_back(path);
    const absl::Cleanup close = [&] { open_.pop_back(); };
    return onnx::IsModelFile(path) ? onnx::ReadModel(path) : ReadGraphFile(path, context());
  };
  return Annotate(path, CatchExceptions(read));
}

absl::StatusOr<Graph> Loader::LoadModel(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(Graph model, Load(path));
  ABSL_RETURN_IF_ERROR(Annotate(path, CheckDeclarations(model.program())));
  model.program().models.try_emplace("", std::filesystem::absolute(path));
  ABSL_RETURN_IF_ERROR(Annotate(path, MoveWeightsToValues(model.program())));
  return model;
}

}  // namespace plait::internal
