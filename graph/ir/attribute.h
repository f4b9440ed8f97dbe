// An operator lists its attributes once, and the graph file's reader and writer, the passes and
// the operator reference all work from that list.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait::internal {

// This holds an enum and the names of its values in order. "false" and "true" are written without
// quotes.
struct Choice {
  template <class Enum>
    requires std::same_as<std::underlying_type_t<Enum>, uint8_t>
  Choice(Enum* choice, std::span<const std::string_view> choices)
      : value(reinterpret_cast<uint8_t*>(choice)), names(choices) {}

  uint8_t* value;
  std::span<const std::string_view> names;
};

struct Attribute {
  enum Presence : uint8_t { kOptional, kRequired };

  std::string_view name;
  // A Tensor is a literal: a number, or nested lists of numbers.
  std::variant<bool*, int64_t*, double*, DType*, Dim*, Placement*, Tensor*, Choice,
               std::vector<int64_t>*, std::vector<Dim>*, std::optional<int64_t>*,
               std::optional<double>*, std::optional<DType>*, std::optional<Dim>*,
               std::optional<std::vector<int64_t>>*, std::vector<std::string>*,
               std::map<std::string, std::vector<double>>*>
      field;
  Presence presence = kOptional;
};

using Attributes = std::vector<Attribute>;

// Returns the exact value as JSON. An optional one that is not set is "null".
std::string Format(const Attribute& attribute);
std::string Format(const std::vector<Dim>& shape);

// Returns every dim that the attributes hold.
std::vector<Dim*> DimsOf(const Attributes& attributes);

// Converts a literal to `dtype`. It is rounded to a float type, and must be exact in any other.
absl::StatusOr<Tensor> LiteralAs(DType dtype, const Tensor& literal);

}  // namespace plait::internal
