#include "plait/plait.h"

#include "plait/graph/file/graph_file.h"
#include "plait/ops/builtin.h"
#include "plait/runtime/files/file.h"
#include "plait/runtime/status.h"

namespace plait {

using internal::BuiltinOperators;
using internal::Guarded;

std::string_view Version() { return PLAIT_VERSION; }

absl::StatusOr<Graph> LoadGraph(const std::string& path) {
  return internal::Within(
      path, Guarded([&] { return internal::ReadGraphFile(path, BuiltinOperators()); }));
}

absl::Status SaveGraph(const Graph& graph, const std::string& path) {
  return Guarded([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::string text,
                          internal::FormatGraphFile(graph, path, BuiltinOperators()));
    return internal::WriteFile(path, text);
  });
}

absl::StatusOr<Graph> ParseGraph(std::string_view text) {
  return Guarded([&] { return internal::ParseGraphFile(text, "", BuiltinOperators()); });
}

absl::StatusOr<std::string> FormatGraph(const Graph& graph) {
  return Guarded([&] { return internal::FormatGraphFile(graph, "", BuiltinOperators()); });
}

std::vector<OperatorDescription> ListOperators() { return BuiltinOperators().Describe(); }

}  // namespace plait
