// Reading typed values out of JSON objects, with messages that quote what is wrong.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {

// This class reads the values of one object, and keeps the first error.
class Fields {
 public:
  explicit Fields(const Json& object);

  // Returns null if the key is absent.
  const Json* Find(std::string_view key, Attribute::Presence presence = Attribute::kOptional);

  // Each leaves its target as it is if the key is absent.
  void Read(const Attribute& attribute);
  void Read(std::string_view key, std::string& text,
            Attribute::Presence presence = Attribute::kOptional);

  std::span<const Json> List(std::string_view key,
                             Attribute::Presence presence = Attribute::kOptional);
  std::vector<std::string> Names(std::string_view key,
                                 Attribute::Presence presence = Attribute::kOptional);

  // Returns the first error. An unknown key is reported first, as the likely cause of the others.
  absl::Status Finish() const;
  const absl::Status& status() const { return status_; }

 private:
  const Json& object_;
  std::vector<std::string_view> asked_;
  absl::Status status_;
};

// A remark is allowed in any object, and is ignored.
bool IsRemark(std::string_view key);

}  // namespace plait::internal
