#include "plait/graph/ir/registry.h"

#include <ranges>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/core_operators.h"

namespace plait::internal {
namespace {

void AppendDescription(std::string* text, const Attribute& attribute) {
  absl::StrAppend(text, attribute.name);
  if (attribute.presence == Attribute::kRequired) return;
  const std::string fallback = Format(attribute);
  absl::StrAppend(text, fallback == "null" ? "?" : "=" + fallback);
  if (const auto* choice = std::get_if<Choice>(&attribute.field)) {
    absl::StrAppend(text, " (", absl::StrJoin(choice->names, ", "), ")");
  }
}

}  // namespace

Registry::Registry() { Add(Grad(0, 0)); }

void Registry::Add(const Operator& prototype) {
  prototypes_[prototype.info().name] = prototype.Clone();
}

absl::StatusOr<std::unique_ptr<Operator>> Registry::Make(std::string_view name) const {
  if (const auto found = prototypes_.find(name); found != prototypes_.end()) {
    return found->second->Clone();
  }
  const auto names = std::views::keys(prototypes_);
  return UnknownName("operator", name, std::vector(names.begin(), names.end()));
}

std::vector<OperatorDescription> Registry::Describe() const {
  std::vector<OperatorDescription> all;
  for (const auto& [name, prototype] : prototypes_) {
    const OperatorInfo info = prototype->info();
    all.push_back({std::string(name), std::string(info.inputs),
                   absl::StrJoin(AttributesOf(*prototype), ", ", AppendDescription),
                   std::string(info.summary)});
  }
  return all;
}

}  // namespace plait::internal
