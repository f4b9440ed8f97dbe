// Builds the bytes of files without Plait's writers.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace plait::test {

std::string Npy(char version, const std::string& header, const std::string& data);
std::string Safetensors(const std::string& header, const std::string& data);

struct ZipOptions {
  bool deflate = false;
  bool zip64 = false;
};

// Returns an archive of names and their contents.
std::string Zip(const std::vector<std::pair<std::string, std::string>>& entries,
                ZipOptions options = {});

// Returns the text in little-endian order, with a byte-order mark.
std::string Utf16(const std::u16string& text);

}  // namespace plait::test
