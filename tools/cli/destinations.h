// Finding a mistyped path before the work, not after it.
#pragma once

#include <cstdint>
#include <string>

#include <absl/status/status.h>

#include "plait/tools/cli/options.h"

namespace plait::cli {

// A file is replaced whole. A stream is added to, and so may be a pipe or a terminal too.
enum class Destination : uint8_t { kFile, kFolder, kStream };

inline bool IsSafetensors(const std::string& path) { return path.ends_with(".safetensors"); }

// An empty path passes.
absl::Status CheckDestination(const std::string& path, Destination kind);

// All of a run's, and that none would destroy another, or a file that the run reads.
absl::Status CheckDestinations(const Options& options, const std::string& weights);

}  // namespace plait::cli
