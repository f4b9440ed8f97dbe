#include "plait/tools/cli/feeds.h"

#include <filesystem>
#include <set>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/job.h"

namespace plait::cli {
namespace {

class FeedMatcher {
 public:
  FeedMatcher(std::string_view flag, Graph& graph)
      : flag_(flag),
        graph_(graph),
        optional_(graph.optional_inputs().begin(), graph.optional_inputs().end()) {
    for (const Declaration& input : graph.inputs()) required_.insert(input.name);
  }

  absl::Status Add(const std::string& option) {
    // Both a name and a path may hold an "=".
    for (size_t at = option.find('='); at != std::string::npos; at = option.find('=', at + 1)) {
      const std::string name = option.substr(0, at);
      if (!IsInput(name)) continue;
      const std::string path = option.substr(at + 1);
      ABSL_ASSIGN_OR_RETURN(const auto file, Open(path));
      if (file->Has(name)) return Match(name, {file, name, path});
      const std::vector<std::string> tensors = file->names();
      return Match(name, {file, tensors.size() == 1 ? tensors[0] : name, path});
    }
    if (std::error_code error;
        option.find('=') != std::string::npos && !std::filesystem::exists(option, error)) {
      return BadUsage(flag_, " ", option, ": the graph has no input \"",
                      option.substr(0, option.find('=')), "\"; ", InputNames());
    }
    return AddFile(option);
  }

  absl::StatusOr<Feeds> Take() && {
    std::erase_if(optional_, [&](const std::string& name) { return !feeds_.contains(name); });
    ABSL_RETURN_IF_ERROR(graph_.RequireInputs(optional_));
    return std::move(feeds_);
  }

 private:
  bool IsInput(const std::string& name) const {
    return required_.contains(name) || optional_.contains(name);
  }

  std::string InputNames() const {
    if (graph_.inputs().empty()) return "it has none";
    const auto append = [](std::string* out, const Declaration& input) { *out += input.name; };
    return "it has " + absl::StrJoin(graph_.inputs(), ", ", append);
  }

  absl::StatusOr<std::shared_ptr<const TensorFile>> Open(const std::string& path) {
    std::shared_ptr<const TensorFile>& file = files_[path];
    if (file == nullptr) {
      ABSL_ASSIGN_OR_RETURN(TensorFile opened, TensorFile::Open(path));
      file = std::make_shared<const TensorFile>(std::move(opened));
    }
    return file;
  }

  absl::Status AddFile(const std::string& path) {
    ABSL_ASSIGN_OR_RETURN(const auto file, Open(path));
    if (file->Has("")) {
      const std::string stem = std::filesystem::path(path).stem();
      if (IsInput(stem)) return Match(stem, {file, "", path});
      if (required_.size() == 1) return Match(*required_.begin(), {file, "", path});
      return BadUsage("say which input ", path, " feeds, as ", flag_, " NAME=FILE; ", InputNames());
    }
    const size_t before = feeds_.size();
    const std::vector<std::string> tensors = file->names();
    for (const std::string& name : tensors) {
      if (IsInput(name)) ABSL_RETURN_IF_ERROR(Match(name, {file, name, path}));
    }
    if (tensors.empty() || feeds_.size() > before) return CheckHasNoParam(*file, path);
    return BadUsage(flag_, " ", path, ": none of its tensors, such as \"", tensors[0],
                    "\", is named after an input of the graph; ", InputNames());
  }

  // The run would silently use another value than the one in the file.
  absl::Status CheckHasNoParam(const TensorFile& file, const std::string& path) const {
    if (SameFile(path, graph_.weights())) return absl::OkStatus();
    for (const Declaration& param : graph_.params()) {
      if (!file.Has(param.name) || feeds_.contains(param.name)) continue;
      return BadUsage(flag_, " ", path, ": \"", param.name, "\" is a param, which ", flag_,
                      " does not set; give ", "the file as --weights too, or feed each input as ",
                      flag_, " NAME=", path);
    }
    return absl::OkStatus();
  }

  absl::Status Match(const std::string& input, Feed feed) {
    if (const auto earlier = feeds_.find(input); earlier != feeds_.end()) {
      return BadUsage(input, " (input): it is fed twice, by ", earlier->second.path, " and by ",
                      feed.path);
    }
    feeds_.emplace(input, std::move(feed));
    return absl::OkStatus();
  }

  std::string_view flag_;
  Graph& graph_;
  std::set<std::string> required_;
  std::set<std::string> optional_;
  std::map<std::string, std::shared_ptr<const TensorFile>> files_;  // The key is the path.
  Feeds feeds_;
};

}  // namespace

absl::StatusOr<Feeds> OpenFeeds(std::string_view flag, const std::vector<std::string>& options,
                                Graph& graph) {
  FeedMatcher matcher(flag, graph);
  for (const std::string& option : options) ABSL_RETURN_IF_ERROR(matcher.Add(option));
  return std::move(matcher).Take();
}

}  // namespace plait::cli
