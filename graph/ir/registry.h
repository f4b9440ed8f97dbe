// The operators that a graph file may name.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace plait {

// One entry of the operator reference.
struct OperatorDescription {
  std::string name;
  std::string inputs;
  std::string attributes;  // Each with its default, or marked as required.
  std::string summary;
};

namespace internal {

class Operator;

class Registry {
 public:
  // Starts with `grad`, which the passes themselves implement.
  Registry();

  // `prototype` has its attributes at their defaults.
  void Add(const Operator& prototype);

  // A new operator, with its attributes at their defaults.
  absl::StatusOr<std::unique_ptr<Operator>> Make(std::string_view name) const;

  std::vector<OperatorDescription> Describe() const;

 private:
  std::map<std::string_view, std::shared_ptr<const Operator>> prototypes_;
};

}  // namespace internal
}  // namespace plait
