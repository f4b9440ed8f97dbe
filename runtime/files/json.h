// Strict JSON, as people save it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

#include "plait/runtime/files/file.h"

namespace plait::internal {

using Json = nlohmann::json;

// Takes comments, a byte-order mark, UTF-16 and any line ending. Refuses a repeated key, and
// text past the limits on size and nesting. A syntax error gives its line and column.
absl::StatusOr<Json> ParseJson(std::string_view text);
absl::StatusOr<Json> ReadJson(const InputFile& file);

// `text` as a JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(std::string_view text);

// The value as a message quotes it: cut short if it is long.
std::string Quote(const Json& value);

}  // namespace plait::internal
