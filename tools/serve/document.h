// The JSON of a request. Tensors are read as a stream, since a tree would take 16 bytes for each
// element and 64 for each nested list, which is up to 32 times the size of the body.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "plait/plait.h"

namespace plait::serve {

using Json = nlohmann::json;

// These are the contents of a "data" list.
struct Elements {
  Shape nesting;  // This is the length of its lists at each depth.
  // All are in `integers` until one is not an integer, and from then on all are in `reals`.
  std::vector<int64_t> integers;
  std::vector<double> reals;
  bool has_bools = false;
};

// In `tree`, the value of each "data" in a list's object is an index into `data`.
struct Document {
  Json tree;
  std::vector<Elements> data;
};

// Refuses a repeated key, uneven lists of data, and a tree that is deep or large.
absl::StatusOr<Document> ParseDocument(std::string_view text);

// Bytes that are not UTF-8 become U+FFFD.
std::string Dump(const Json& value);

// Formats a value for an error message, and cuts it short if it is long.
std::string Quote(const Json& value);

template <class... Parts>
absl::Status BadRequest(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace plait::serve
