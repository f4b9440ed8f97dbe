#include "plait/tests/support/file_bytes.h"

#include <cstdint>

#define MINIZ_NO_ZLIB_COMPATIBLE_NAMES
#include <miniz.h>

namespace plait::test {
namespace {

using namespace std::string_literals;

std::string LittleEndian(uint64_t value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(value >> 8 * i);
  return text;
}

std::string Deflated(const std::string& data) {
  std::string packed(data.size() * 2 + 64, '\0');
  packed.resize(tdefl_compress_mem_to_mem(packed.data(), packed.size(), data.data(), data.size(),
                                          TDEFL_DEFAULT_MAX_PROBES));
  return packed;
}

}  // namespace

std::string Npy(char version, const std::string& header, const std::string& data) {
  return "\x93NUMPY"s + version + '\0' + LittleEndian(header.size(), version == 1 ? 2 : 4) +
         header + data;
}

std::string Safetensors(const std::string& header, const std::string& data) {
  return LittleEndian(header.size(), 8) + header + data;
}

// With `zip64`, every field that can be is all ones, as in an archive past 4 GiB.
std::string Zip(const std::vector<std::pair<std::string, std::string>>& entries,
                ZipOptions options) {
  const auto field = [&](uint64_t value, int bytes) {
    return LittleEndian(options.zip64 ? ~uint64_t{0} : value, bytes);
  };
  const auto wide = [](uint64_t value) { return LittleEndian(value, 8); };
  std::string body;
  std::string directory;
  for (const auto& [name, data] : entries) {
    const std::string packed = options.deflate ? Deflated(data) : data;
    const std::string extra =
        options.zip64 ? "\1\0\x18\0"s + wide(data.size()) + wide(packed.size()) + wide(body.size())
                      : "";
    const auto checksum = mz_crc32(0, reinterpret_cast<const uint8_t*>(data.data()), data.size());
    std::string shared = "\x2D\0\0\x08"s + LittleEndian(options.deflate ? 8 : 0, 6);
    shared += LittleEndian(checksum, 4) + field(packed.size(), 4) + field(data.size(), 4);
    shared += LittleEndian(name.size(), 2) + LittleEndian(extra.size(), 2);
    directory.append("PK\1\2\x2D\0"s).append(shared).append(10, '\0');
    directory.append(field(body.size(), 4)).append(name).append(extra);
    body.append("PK\3\4").append(shared).append(name).append(extra).append(packed);
  }
  std::string end;
  if (options.zip64) {
    end = "PK\6\6" + wide(44) + "\x2D\0\x2D\0"s + wide(0) + wide(entries.size()) +
          wide(entries.size()) + wide(directory.size()) + wide(body.size()) + "PK\6\7\0\0\0\0"s +
          wide(body.size() + directory.size()) + LittleEndian(1, 4);
  }
  return body + directory + end + "PK\5\6\0\0\0\0"s + field(entries.size(), 2) +
         field(entries.size(), 2) + field(directory.size(), 4) + field(body.size(), 4) + "\0\0"s;
}

std::string Utf16(const std::u16string& text) {
  std::string bytes = "\xFF\xFE";
  for (const char16_t unit : text) bytes += LittleEndian(unit, 2);
  return bytes;
}

}  // namespace plait::test
