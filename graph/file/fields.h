// Reading typed values out of JSON objects, with messages that quote what is wrong.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {

// Hands out the values of one object, and keeps the first error.
class Fields {
 public:
  explicit Fields(const Json& object);

  // Null if the key is absent.
  const Json* Find(std::string_view key, Attribute::Presence presence = Attribute::kOptional);

  // Each leaves its target as it is if the key is absent.
  void Read(const Attribute& attribute);
  void Read(std::string_view key, std::string& text,
            Attribute::Presence presence = Attribute::kOptional);

  std::span<const Json> List(std::string_view key,
                             Attribute::Presence presence = Attribute::kOptional);
  std::vector<std::string> Names(std::string_view key,
                                 Attribute::Presence presence = Attribute::kOptional);

  // The first error. A key that was never asked for comes before all others, as their likely cause.
  absl::Status Finish() const;
  const absl::Status& status() const { return status_; }

 private:
  const Json& object_;
  std::vector<std::string_view> asked_;
  absl::Status status_;
};

// Whether this is a remark, which may stand in any object.
bool IsRemark(std::string_view key);

}  // namespace plait::internal
