// Finding a mistyped path before the work, not after it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "plait/tools/cli/job.h"

namespace plait::cli {

// A file is replaced whole, at the far end of a link. Weights replace the link itself. A stream is
// added to, and so may be a pipe or a terminal too.
enum class Destination : uint8_t { kFile, kWeights, kFolder, kStream };

inline bool IsSafetensors(const std::string& path) { return path.ends_with(".safetensors"); }

// The answer does not depend on how the paths are spelled or linked, or on whether they exist.
bool SameFile(const std::string& a, const std::string& b);

// Returns a name beside `path` that no file has, such as "log.TAG.csv" for "log.csv".
std::string UnusedName(const std::string& path, std::string_view tag);

// Returns the folder in which the file will be made.
std::filesystem::path FolderOf(const std::string& path, Destination kind);

Destination KindOfCheckpoint(const Job& job, const Options& options);

// Checks that all the files of a command can be written, and that none would destroy another, a
// file that the command reads, a checkpoint or an export.
absl::Status CheckDestinations(const Job& job, const Options& options);

}  // namespace plait::cli
