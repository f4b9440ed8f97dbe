// Strict JSON, as people save it.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

#include "plait/runtime/io/file.h"

namespace plait::internal {

using Json = nlohmann::json;

// The most entries that the list under a top-level key may have.
struct ListLimit {
  std::string_view key;
  int64_t most = std::numeric_limits<int64_t>::max();
};

// Takes comments, a byte-order mark, UTF-16 and any line ending. Refuses a repeated key, and
// text past a limit before it parses any. A syntax error gives its line and column.
absl::StatusOr<Json> ParseJson(std::string_view text, const ListLimit& list = {});
absl::StatusOr<Json> ReadJson(const InputFile& file, const ListLimit& list = {});

// Empties a parsed value. Its destructor allocates, and would abort if memory had run out.
void Release(Json& value) noexcept;

// `text` as a JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(std::string_view text);

// The value as a message quotes it: cut short if it is long.
std::string Quote(const Json& value);

}  // namespace plait::internal
