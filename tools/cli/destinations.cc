#include "plait/tools/cli/destinations.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <absl/status/status_macros.h>

namespace plait::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTheWeights = "the weights";

struct Written {
  std::string_view option;
  std::string path;
  Destination kind;
  std::set<std::string_view> may_replace;
};

fs::path Resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  return whole.empty() ? path : whole;
}

std::string IdentityOf(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return Resolved(path);
  return absl::StrCat(info.st_dev, ":", info.st_ino);
}

bool IsLink(const std::string& path) {
  std::error_code error;
  return fs::is_symlink(path, error);
}

bool IsInLinkedFolder(const std::string& path) {
  std::error_code error;
  const fs::path folder = fs::absolute(path, error).lexically_normal().parent_path();
  return folder != Resolved(folder);
}

bool HasMetadata(const std::string& path, const std::string& key) {
  if (std::error_code error; !fs::is_regular_file(path, error)) return false;
  const absl::StatusOr<TensorFile> file = TensorFile::Open(path);
  return file.ok() && file->metadata().contains(key);
}

absl::Status CheckWritable(const std::string& path, Destination kind) {
  using enum Destination;
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  const bool exists = fs::exists(status);
  if (exists && fs::is_directory(status) != (kind == kFolder)) {
    return BadUsage(path, kind == kFolder
                              ? " is a file; give a folder, or a name that ends in .safetensors"
                              : " is a folder, not a file");
  }
  const bool in_place = exists && (kind == kFolder || kind == kStream);
  if (exists && !in_place && !fs::is_regular_file(status)) {
    return BadUsage(path, ": cannot write: it is not a regular file");
  }
  const std::string changed = in_place ? path : FolderOf(path, kind).string();
  if (!in_place && !fs::is_directory(changed, error)) {
    return BadUsage(path, ": cannot write: there is no folder ", changed);
  }
  if (access(changed.c_str(), W_OK) == 0) return absl::OkStatus();
  return BadUsage(path, ": cannot write: ", changed, " is read-only");
}

// Other programs tell a file's format from its name.
absl::Status CheckNames(const Job& job, const Options& options) {
  if (options.output.ends_with(".npy") || options.output.ends_with(".npz")) {
    return BadUsage("-o ", options.output,
                    ": give a .safetensors file, or a folder for .npy files");
  }
  if (const absl::Status named = CheckCheckpointName(options.save); !named.ok()) {
    return BadUsage("--save ", named.message());
  }
  for (const auto& [path, how] : job.exports()) {
    const absl::Status named = IsOnnx(path) ? absl::OkStatus() : CheckCheckpointName(path);
    if (!named.ok()) return BadUsage("--export ", named.message());
  }
  return absl::OkStatus();
}

std::vector<Written> WrittenBy(const Job& job, const Options& options) {
  using enum Destination;
  const bool generates = options.command == "generate";
  const bool folder = (options.command == "run" || generates) && !IsSafetensors(options.output);
  std::vector<Written> written = {
      {"-o", options.output, folder ? kFolder : kFile},
      {"--trace", options.trace, kFile},
      {"--svg", options.svg, kFile},
      {"--save", options.save, KindOfCheckpoint(job, options), {"--resume", kTheWeights}},
      {"--log", options.log, kStream}};
  for (const auto& [path, how] : job.exports()) {
    // Only an export of all the weights can take their place.
    Written& file = written.emplace_back("--export", path, kWeights);
    if (how.model.empty() && how.like.empty() && !IsOnnx(path)) file.may_replace = {kTheWeights};
  }
  std::erase_if(written, [](const Written& file) { return file.path.empty(); });
  if (std::error_code error; folder && fs::is_directory(options.output, error)) {
    for (const std::string& name :
         generates ? std::vector<std::string>{"tokens"} : job.graph().outputs()) {
      written.push_back({"-o", fs::path(options.output) / TensorWriter::NpyName(name), kFile});
    }
  }
  return written;
}

// Returns the roles of each file that the command reads, by the identity of the file.
std::map<std::string, std::set<std::string_view>> RolesOf(const Job& job, const Options& options) {
  std::map<std::string, std::set<std::string_view>> roles;
  const auto add = [&](std::string_view role, const std::string& path) {
    if (!path.empty()) roles[IdentityOf(path)].insert(role);
  };
  add("the graph", options.graph);
  add(kTheWeights, job.graph().weights());
  add("--resume", options.resume);
  for (const auto& [input, feed] : job.feeds()) add("-i", feed.path);
  for (const auto& [path, how] : job.exports()) add("--like", how.like);
  for (const auto& [name, path] : job.graph().models()) {
    if (!path.empty()) roles.insert({IdentityOf(path), {"the original model"}});
  }
  for (const std::string& path : job.files()) {
    roles.insert({IdentityOf(path), {"a part of the model or of the inputs"}});
  }
  return roles;
}

absl::Status CheckReplaced(const Written& file, const Job& job, const Options& options) {
  const std::string& weights = job.graph().weights();
  const auto entry = [](const std::string& path) {
    return FolderOf(path, Destination::kWeights) / fs::path(path).filename();
  };
  if (SameFile(file.path, weights) && IsLink(weights) && entry(file.path) != entry(weights)) {
    return BadUsage(file.option, " ", file.path, ": the weights are read through the link ",
                    weights, ", and other programs may share its far end; choose another name");
  }
  if (options.overwrite) return absl::OkStatus();
  const bool checkpoint = HasMetadata(file.path, "plait.checkpoint");
  if (SameFile(file.path, weights) && IsInLinkedFolder(weights)) {
    return BadUsage(file.option, " ", file.path, ": the weights are read through a link to a ",
                    "folder, which other programs may share; choose another name, or --overwrite");
  }
  const bool saves = file.option == "--save";
  if (saves && SameFile(file.path, options.resume) && (checkpoint || !IsLink(file.path))) {
    return absl::OkStatus();
  }
  std::error_code error;
  const bool occupied = fs::is_regular_file(file.path, error) && !fs::is_empty(file.path, error);
  // A run that resumes goes on from the one that wrote the export.
  const bool is_model = file.option == "--export" && IsOnnx(file.path) && occupied;
  const bool exported = (is_model || HasMetadata(file.path, "plait.weights")) &&
                        (file.option != "--export" || job.settings().checkpoint.empty());
  const bool foreign = occupied && (saves || (file.option == "--export" && !is_model &&
                                              !HasMetadata(file.path, "plait.weights")));
  const bool guarded = checkpoint || ((exported || foreign) && !SameFile(file.path, weights));
  if (!guarded) return absl::OkStatus();
  return BadUsage(
      file.option, " ", file.path, ": ",
      checkpoint ? "a checkpoint"
      : is_model ? "a model"
      : exported ? "an export"
                 : "a file",
      " is there already; ", saves && checkpoint ? "go on from it with --resume, or " : "",
      options.command != "plan" ? "replace it with --overwrite" : "choose another name");
}

}  // namespace

bool SameFile(const std::string& a, const std::string& b) {
  return !a.empty() && !b.empty() && IdentityOf(a) == IdentityOf(b);
}

std::string UnusedName(const std::string& path, std::string_view tag) {
  const fs::path wanted(path);
  for (int serial = 1;; ++serial) {
    const fs::path name = fs::path(wanted).replace_extension(absl::StrCat(
        ".", tag, serial > 1 ? absl::StrCat("-", serial) : "", wanted.extension().string()));
    if (std::error_code error; !fs::exists(fs::symlink_status(name, error))) return name;
  }
}

fs::path FolderOf(const std::string& path, Destination kind) {
  std::error_code error;
  const fs::path named = kind == Destination::kWeights ? fs::absolute(path, error) : Resolved(path);
  return Resolved((named.has_filename() ? named : named.parent_path()).parent_path());
}

Destination KindOfCheckpoint(const Job& job, const Options& options) {
  return SameFile(options.save, job.graph().weights()) ? Destination::kWeights : Destination::kFile;
}

absl::Status CheckDestinations(const Job& job, const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckNames(job, options));
  const std::vector<Written> written = WrittenBy(job, options);
  auto roles = RolesOf(job, options);
  for (const Written& file : written) {
    std::set<std::string_view>& others = roles[IdentityOf(file.path)];
    for (const std::string_view other : others) {
      if (file.may_replace.contains(other)) continue;
      return BadUsage(other, " and ", file.option, " both name ", file.path);
    }
    others.insert(file.option);
  }
  for (const Written& file : written) {
    ABSL_RETURN_IF_ERROR(CheckWritable(file.path, file.kind));
    ABSL_RETURN_IF_ERROR(CheckReplaced(file, job, options));
  }
  return absl::OkStatus();
}

}  // namespace plait::cli
