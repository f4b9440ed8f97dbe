#include "plait/tools/cli/destinations.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {
namespace {

namespace fs = std::filesystem;

bool SameFile(const std::string& a, const std::string& b) {
  std::error_code error;
  const auto resolved = [&](const std::string& path) {
    const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
    return whole.empty() ? fs::path(path) : whole;
  };
  return !b.empty() && resolved(a) == resolved(b);
}

}  // namespace

absl::Status CheckDestination(const std::string& path, Destination kind) {
  if (path.empty()) return absl::OkStatus();
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  const bool exists = fs::exists(status);
  if (exists && fs::is_directory(status) != (kind == Destination::kFolder)) {
    return BadUsage(path, kind == Destination::kFolder
                              ? " is a file; give a folder, or a name that ends in .safetensors"
                              : " is a folder, not a file");
  }
  if (exists && kind == Destination::kFile && !fs::is_regular_file(status)) {
    return BadUsage(path, ": cannot write: it is not a regular file");
  }
  // The file that a link leads to is replaced, in its own folder.
  const fs::path named = exists ? fs::canonical(path, error) : fs::path(path);
  fs::path parent = (named.has_filename() ? named : named.parent_path()).parent_path();
  if (parent.empty()) parent = ".";
  if (!exists && !fs::is_directory(parent, error)) {
    return BadUsage(path, ": cannot write: there is no folder ", parent.string());
  }
  const std::string changed = exists && kind != Destination::kFile ? path : parent.string();
  if (access(changed.c_str(), W_OK) == 0) return absl::OkStatus();
  return BadUsage(path, ": cannot write: ", changed, " is read-only");
}

absl::Status CheckDestinations(const Options& options, const std::string& weights) {
  if (options.output.ends_with(".npy") || options.output.ends_with(".npz")) {
    return BadUsage("-o ", options.output,
                    ": give a .safetensors file, or a folder for .npy files");
  }
  std::vector<std::pair<std::string_view, std::string>> named = {
      {"the graph", options.graph}, {"the weights", weights}, {"--resume", options.resume}};
  for (const std::string& input : options.inputs) {
    named.emplace_back("-i", input);
    named.emplace_back("-i", input.substr(input.find('=') + 1));
  }
  struct Written {
    std::string_view option;
    const std::string& path;
    Destination kind;
    std::vector<std::string_view> may_replace;
  };
  using enum Destination;
  for (const auto& [option, path, kind, may_replace] :
       {Written{"-o", options.output, IsSafetensors(options.output) ? kFile : kFolder, {"-i"}},
        Written{"--trace", options.trace, kFile, {}},
        Written{"--save", options.save, kFile, {"--resume", "the weights"}},
        Written{"--export", options.exported, kFile, {"the weights"}},
        Written{"--log", options.log, kStream, {}}}) {
    if (path.empty()) continue;
    for (const auto& [other, its_path] : named) {
      if (std::ranges::count(may_replace, other) == 0 && SameFile(path, its_path)) {
        return BadUsage(other, " and ", option, " both name ", path);
      }
    }
    named.emplace_back(option, path);
    ABSL_RETURN_IF_ERROR(CheckDestination(path, kind));
  }
  return absl::OkStatus();
}

}  // namespace plait::cli
