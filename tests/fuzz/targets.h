// Fuzz targets: one for each reader of files.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace plait::test {

struct FuzzTarget {
  std::string_view name;
  // Returns whether the reader took the bytes. It throws if the reader breaks a promise: a refusal
  // must be a clear one, and what is taken must hang together.
  bool (*read)(std::string_view bytes);
  // Valid files, which use every part of the format.
  std::vector<std::string> seeds;
  // Pieces of the format, for mutations to insert.
  std::vector<std::string> words;
};

std::span<const FuzzTarget> FuzzTargets();

}  // namespace plait::test
