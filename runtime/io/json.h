// Parsing and formatting JSON.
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
// This keeps keys in the order of their insertion, but finds one only by a linear search.
using OrderedJson = nlohmann::ordered_json;

// The list under the top-level `key` may hold at most `most` objects.
struct ListLimit {
  std::string_view key;
  int64_t most = std::numeric_limits<int64_t>::max();
};

// The text may be UTF-8 or UTF-16, and may have comments and a byte-order mark. A repeated key or
// a limit that is passed is an error, which is found before any value is built.
absl::StatusOr<Json> ParseJson(std::string text, const ListLimit& list = {});
absl::StatusOr<Json> ReadJson(const InputFile& file, const ListLimit& list = {});

// Empties a value. Its destructor would allocate, and so abort if memory has run out.
template <class AnyJson>
void Release(AnyJson& value) noexcept {
  if (!value.is_structured()) return;
  for (AnyJson& item : value) Release(item);
  value.clear();
}

// Formats a value on one line, with a space after each comma and colon. Here and below, bytes that
// are not UTF-8 become U+FFFD.
std::string FormatJson(OrderedJson value);

// Formats an object for people to read: each of its members, and each of theirs, starts a line.
std::string FormatJsonDocument(OrderedJson object);

// Returns `text` as a JSON string, with its quotes.
std::string JsonString(std::string_view text);

// Formats a value for an error message, and cuts it short if it is long.
std::string Quote(const Json& value);

}  // namespace plait::internal
