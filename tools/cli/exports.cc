#include "plait/tools/cli/exports.h"

#include <ranges>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {
namespace {

// Splits [NAME=]FILE. A path may have "=" too, as in "lr=0.1/w.safetensors", so the text is all
// path in a graph without named models, or if a "/" comes first.
absl::StatusOr<std::pair<std::string, std::string>> NameAndPath(std::string_view option,
                                                                const std::string& text,
                                                                const Graph& graph) {
  std::vector<std::string> names;
  for (const std::string& name : std::views::keys(graph.models())) {
    if (name.empty()) continue;
    if (text == name + "=") return BadUsage(option, " ", text, ": the path is empty");
    if (text.starts_with(name + "=")) return std::pair(name, text.substr(name.size() + 1));
    names.push_back(name);
  }
  if (names.empty() || text.find('=') >= text.find('/')) return std::pair("", text);
  return BadUsage(option, " ", text, ": the graph's models are ", absl::StrJoin(names, ", "),
                  "; if this is a path, start it with ./");
}

}  // namespace

bool IsOnnx(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".onnx"); }

absl::StatusOr<std::vector<Export>> ParseExports(const Options& options, const Graph& graph) {
  std::vector<Export> exports;
  for (const std::string& text : options.exports) {
    ABSL_ASSIGN_OR_RETURN(const auto target, NameAndPath("--export", text, graph));
    exports.push_back({target.second, {.model = target.first}});
  }
  for (const std::string& text : options.likes) {
    ABSL_ASSIGN_OR_RETURN(const auto original, NameAndPath("--like", text, graph));
    const auto& [name, path] = original;
    bool used = false;
    for (Export& wanted : exports) {
      if (wanted.options.model != name || IsOnnx(wanted.path)) continue;
      if (!wanted.options.like.empty()) return BadUsage("--like ", text, ": it is given twice");
      wanted.options.like = path;
      used = true;
    }
    if (used) continue;
    return BadUsage("--like ", text, " needs --export ", name, name.empty() ? "" : "=",
                    "FILE.safetensors");
  }
  return exports;
}

}  // namespace plait::cli
