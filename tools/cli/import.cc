#include "plait/tools/cli/import.h"

#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/job.h"

namespace plait::cli {
namespace {

namespace fs = std::filesystem;

// An import ends its graph file with a remark that holds a checksum of the text before it.
constexpr std::string_view kRemarkStart = ",\n  \"doc\": \"Written by plait import, checksum ";
constexpr std::string_view kObjectEnd = "\n}\n";

std::string RemarkFor(std::string_view text) {
  return absl::StrCat(kRemarkStart, absl::Hex(std::hash<std::string_view>()(text)), "\"",
                      kObjectEnd);
}

std::string ContentsOf(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(text).str();
}

bool HoldsOtherWork(const std::string& path) {
  const std::string text = ContentsOf(path);
  return !text.empty() && !text.ends_with(RemarkFor(text.substr(0, text.rfind(kRemarkStart))));
}

absl::Status AddRemark(const std::string& path) {
  std::string text = ContentsOf(path);
  if (text.ends_with(kObjectEnd)) {
    text.resize(text.size() - kObjectEnd.size());
    std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
    // Spaces take the room first, so that a full disk leaves valid JSON.
    const std::string remark = RemarkFor(text);
    file.seekp(0, std::ios::end) << std::string(remark.size() - kObjectEnd.size(), ' ');
    if (file.flush().seekp(std::ssize(text)) << remark << std::flush) return absl::OkStatus();
  }
  return absl::UnavailableError(path + ": cannot write");
}

}  // namespace

absl::StatusOr<std::string> Import(const Options& options) {
  const std::string weights = fs::path(options.output).replace_extension(".safetensors");
  if (weights == options.output || SameFile(options.output, options.graph)) {
    return BadUsage("-o ", options.output,
                    ": give the graph file a name of its own, such as model.json");
  }
  ABSL_ASSIGN_OR_RETURN(Job job, Job::Load(options));
  ABSL_RETURN_IF_ERROR(CheckDestinations(job, options));
  if (!options.overwrite && HoldsOtherWork(options.output)) {
    return BadUsage("-o ", options.output, ": the file is not as an import left it; choose ",
                    "another name, or replace it with --overwrite");
  }
  if (SameFile(weights, job.graph().weights())) {
    return BadUsage("-o ", options.output, ": its weights would replace ", weights,
                    ", which the import reads; choose another name");
  }
  ABSL_RETURN_IF_ERROR(job.QuantizeNow());
  Graph graph = std::move(job).TakeGraph();
  ABSL_RETURN_IF_ERROR(MoveValuesToWeights(graph, weights));
  ABSL_RETURN_IF_ERROR(SaveGraph(graph, options.output));
  ABSL_RETURN_IF_ERROR(AddRemark(options.output));
  return absl::StrCat(options.output, "\n", graph.weights(), graph.weights().empty() ? "" : "\n");
}

}  // namespace plait::cli
