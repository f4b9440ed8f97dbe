#include "plait/tools/cli/ignored_options.h"

#include <algorithm>
#include <string>
#include <vector>

#include <absl/strings/str_join.h>

#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// A param that the weights lack keeps its value. If it has none, loading it fails or warns.
void WarnOfPartialWeights(const std::string& path, const Graph& graph) {
  constexpr size_t kMostNamed = 20;
  const absl::StatusOr<TensorFile> file = TensorFile::Open(path);
  if (!file.ok()) return;
  // Plait saves a param that shares its key under its name.
  const bool saved_by_plait =
      file->metadata().contains("plait.checkpoint") || file->metadata().contains("plait.weights");
  size_t taken = 0;
  std::vector<std::string> kept;
  for (const Declaration& param : graph.params()) {
    if (file->Has(param.key) || (saved_by_plait && file->Has(param.name))) {
      ++taken;
    } else if (param.value) {
      kept.push_back(param.name);
    }
  }
  if (taken == 0 || kept.empty()) return;
  if (const size_t count = kept.size(); count > kMostNamed) {
    kept.resize(kMostNamed);
    kept.push_back(absl::StrCat("and ", count - kMostNamed, " more"));
  }
  Warn(absl::StrCat("--weights ", path, " has ", taken, " of the ", graph.params().size(),
                    " params; these keep the values in the graph: ", absl::StrJoin(kept, ", ")));
}

}  // namespace

void WarnIfGiven(const Options& options, std::initializer_list<const char*> flags,
                 std::string_view reason) {
  for (const char* flag : flags) {
    if (options.given.contains(flag)) Warn(absl::StrCat(flag, " has no effect: ", reason));
  }
}

void WarnOfIgnoredOptions(const Options& options, const Job& job) {
  const bool plans = options.command == "plan";
  const auto is_gpu = [](const std::string& device) { return device.starts_with("cuda"); };
  if (std::ranges::none_of(job.settings().devices, is_gpu)) {
    WarnIfGiven(options, {"--transport", "--cuda-graph", "--tf32", "--sm-margin"},
                "no device is a GPU");
  } else if (plans) {
    WarnIfGiven(options, {"--cuda-graph", "--tf32", "--sm-margin"}, "a plan runs nothing");
  }
  if (plans) {
    WarnIfGiven(options, {"--timeout", "--random", "--weights"}, "a plan runs nothing");
  }
  if (plans || options.weights.empty()) return;
  if (job.settings().checkpoint.empty()) {
    WarnOfPartialWeights(options.weights, job.graph());
  } else {
    Warn(absl::StrCat("the params come from --resume ", options.resume, ", not from --weights ",
                      options.weights));
  }
}

}  // namespace plait::cli
