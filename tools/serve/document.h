// The JSON of a request. Tensors' data is read straight into the tensors, since a tree would take
// up to 32 times the size of the body, and could not hold Python's bare NaN and Infinity.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "plait/plait.h"

namespace plait::serve {

using Json = nlohmann::json;

// A list in an object in a list of the request, such as an input's "data", is left as text. In
// `tree` it is a list of one index into `lists`.
struct Document {
  std::string_view ListAt(const Json& place) const { return lists.at(place.at(0).get<size_t>()); }

  Json tree;
  std::vector<std::string_view> lists;
};

// Refuses a repeated key, and a tree that is deep or large.
Document ParseDocument(std::string_view text);

bool IsInt64(const Json& value);

// An integer must fit in an int64, but an unsigned one may be any 64 bits.
struct Field {
  std::string_view key;
  Json::value_t kind;
  bool required = false;
};

// Refuses an object that does not have these fields. It drops those that are null, which is how
// some clients leave one out.
void CheckFields(std::string_view what, Json& object, std::initializer_list<Field> fields,
                 bool allow_others = false);

// Bytes that are not UTF-8 become U+FFFD.
std::string Dump(const Json& value);

// Formats a value for an error message, and cuts it short if it is long.
std::string Quote(const Json& value);

}  // namespace plait::serve
