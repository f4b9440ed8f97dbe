#include "plait/plait.h"

#include "plait/config.h"
#include "plait/custom.h"
#include "plait/graph/file/graph_file.h"
#include "plait/ops/builtin.h"
#include "plait/runtime/files/file.h"
#include "plait/runtime/status.h"

namespace plait {

using internal::BuiltinOperators;
using internal::Guarded;

namespace custom {

Registry Builtins() { return BuiltinOperators(); }

absl::StatusOr<Graph> LoadGraph(const std::string& path, const Registry& operators) {
  return internal::Within(path, Guarded([&] { return ReadGraphFile(path, operators); }));
}

absl::Status SaveGraph(const Graph& graph, const std::string& path, const Registry& operators) {
  return Guarded([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::string text, FormatGraphFile(graph, path, operators));
    return internal::WriteFile(path, text);
  });
}

absl::StatusOr<Graph> ParseGraph(std::string_view text, const Registry& operators) {
  return Guarded([&] { return ParseGraphFile(text, "", operators); });
}

absl::StatusOr<std::string> FormatGraph(const Graph& graph, const Registry& operators) {
  return Guarded([&] { return FormatGraphFile(graph, "", operators); });
}

}  // namespace custom

std::string_view Version() { return PLAIT_VERSION; }

absl::StatusOr<Graph> LoadGraph(const std::string& path) {
  return custom::LoadGraph(path, BuiltinOperators());
}

absl::Status SaveGraph(const Graph& graph, const std::string& path) {
  return custom::SaveGraph(graph, path, BuiltinOperators());
}

absl::StatusOr<Graph> ParseGraph(std::string_view text) {
  return custom::ParseGraph(text, BuiltinOperators());
}

absl::StatusOr<std::string> FormatGraph(const Graph& graph) {
  return custom::FormatGraph(graph, BuiltinOperators());
}

std::string GraphSchema() { return GraphFileSchema(BuiltinOperators()); }

std::vector<OperatorDescription> ListOperators() { return BuiltinOperators().Describe(); }

}  // namespace plait
