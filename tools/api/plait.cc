#include "plait/plait.h"

#include <filesystem>

#include "plait/config.h"
#include "plait/custom.h"
#include "plait/graph/file/file_name.h"
#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/attribute.h"
#include "plait/ops/onnx/import.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/io/file.h"
#include "plait/tools/api/load.h"

namespace plait {

using internal::CatchExceptions;
using internal::GetBuiltins;

namespace custom {

Registry Builtins() { return GetBuiltins().operators; }

absl::StatusOr<Graph> LoadGraph(const std::string& path, const Registry& operators) {
  return internal::Loader(operators).Load(path);
}

absl::Status SaveGraph(const Graph& graph, const std::string& path, const Registry& operators) {
  return CatchExceptions([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(internal::CheckFileName(path, ".json"));
    if (std::error_code error; std::filesystem::equivalent(path, graph.weights(), error)) {
      return internal::BadInput(path, ": it holds the graph's weights; choose another name");
    }
    ABSL_ASSIGN_OR_RETURN(const std::string text, FormatGraphFile(graph, path, operators));
    return internal::WriteFile(path, text);
  });
}

absl::StatusOr<Graph> ParseGraph(std::string_view text, const Registry& operators) {
  return CatchExceptions([&] {
    return internal::onnx::IsModel(text)
               ? internal::onnx::ParseModel(text)
               : ParseGraphFile(text, "", internal::Loader(operators).context());
  });
}

absl::StatusOr<std::string> FormatGraph(const Graph& graph, const Registry& operators) {
  return CatchExceptions([&] { return FormatGraphFile(graph, "", operators); });
}

}  // namespace custom

std::string_view Version() { return PLAIT_VERSION; }

absl::StatusOr<Graph> LoadGraph(const std::string& path) {
  return custom::LoadGraph(path, GetBuiltins().operators);
}

absl::Status SaveGraph(const Graph& graph, const std::string& path) {
  return custom::SaveGraph(graph, path, GetBuiltins().operators);
}

absl::Status CheckCheckpointName(const std::string& path) {
  return CatchExceptions(
      [&] { return internal::CheckFileName(path, ".safetensors", OnLink::kReplace); });
}

absl::Status MoveValuesToWeights(Graph& graph, const std::string& path) {
  return CatchExceptions([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(graph.program().status);
    if (!graph.weights().empty()) {
      return internal::BadInput("the graph has weights already, in ", graph.weights());
    }
    TensorMap values;
    std::vector<Declaration*> moved;
    for (Declaration& param : graph.program().params.declared) {
      // A scalar that fills a param is shorter as it is.
      if (!param.value || (param.value->shape().empty() && !param.shape.empty())) continue;
      ABSL_ASSIGN_OR_RETURN(const Tensor value, internal::LiteralAs(param.dtype, *param.value));
      if (!values.emplace(param.key, value).second) {
        return internal::BadInput("two params have the key \"", param.key, "\"");
      }
      moved.push_back(&param);
    }
    if (moved.empty()) return absl::OkStatus();
    // A published model often has its own model.safetensors beside its model.onnx.
    const Metadata mark = {{"plait.imported", "1"}};
    if (std::error_code error; std::filesystem::is_regular_file(path, error)) {
      const absl::StatusOr<TensorFile> old = TensorFile::Open(path);
      if (!old.ok() || old->metadata() != mark) {
        return internal::BadInput(
            path, " exists, and is not from an import; remove it, or choose another name");
      }
    }
    ABSL_RETURN_IF_ERROR(SaveSafetensors(path, values, mark));
    for (Declaration* param : moved) param->value.reset();
    graph.SetWeights(path);
    return absl::OkStatus();
  });
}

absl::StatusOr<Graph> ParseGraph(std::string_view text) {
  return custom::ParseGraph(text, GetBuiltins().operators);
}

absl::StatusOr<std::string> FormatGraph(const Graph& graph) {
  return custom::FormatGraph(graph, GetBuiltins().operators);
}

std::string GraphSchema() { return GraphFileSchema(GetBuiltins().operators); }

std::vector<OperatorDescription> ListOperators() { return GetBuiltins().operators.Describe(); }

}  // namespace plait
