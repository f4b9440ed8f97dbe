// Graph files. docs/graph-file.md gives the format.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/graph/ir/graph.h"
#include "plait/graph/ir/registry.h"

namespace plait::internal {

inline constexpr int kFormatVersion = 1;

// A reader takes its operators from the registry, and the file of a `model` node from `load_model`.
struct ReadContext {
  const Registry& registry;
  std::function<absl::StatusOr<Graph>(const std::string& path)> load_model;
};

// `path` is where the text comes from or will be saved. Other files are named relative to it.
absl::StatusOr<Graph> ParseGraphFile(std::string_view text, const std::string& path,
                                     const ReadContext& context);
absl::StatusOr<Graph> ReadGraphFile(const std::string& path, const ReadContext& context);

// Adds what a part of a graph file says: an object with any of the file's keys, which may name the
// vars that the graph has already. If it fails, the graph is as it was.
absl::Status ExtendGraph(Graph& graph, std::string_view text, const ReadContext& context);

// The text has a line for each node, and omits default attributes. Reading it gives the same graph.
absl::StatusOr<std::string> FormatGraphFile(const Graph& graph, const std::string& path,
                                            const Registry& registry);

// Returns a JSON Schema that every graph file with these operators meets.
std::string GraphFileSchema(const Registry& registry);

}  // namespace plait::internal
