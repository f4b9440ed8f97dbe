// Graph files. docs/graph-file.md gives the format.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/graph/ir/graph.h"
#include "plait/graph/ir/registry.h"

namespace plait::internal {

inline constexpr int kFormatVersion = 1;

// `path` is where the text is from, or is to go: the weights are named relative to it.
absl::StatusOr<Graph> ParseGraphFile(std::string_view text, const std::string& path,
                                     const Registry& registry);
absl::StatusOr<Graph> ReadGraphFile(const std::string& path, const Registry& registry);

// A node to a line, with attributes at their defaults left out. Reading it gives the same graph.
absl::StatusOr<std::string> FormatGraphFile(const Graph& graph, const std::string& path,
                                            const Registry& registry);

// A JSON Schema that every graph file with these operators meets.
std::string GraphFileSchema(const Registry& registry);

}  // namespace plait::internal
