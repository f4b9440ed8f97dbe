#include "plait/graph/ir/match.h"

#include <algorithm>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

bool Match::is(std::string_view op) const {
  return id_ < Count(*makers_) && (*makers_)[id_] != kNone && node().op->info().name == op;
}

std::string_view Match::choice(std::string_view name) const {
  const Choice choice = std::get<Choice>(Find(name).field);
  return choice.names[*choice.value];
}

Attribute Match::Find(std::string_view name) const {
  const Attributes attributes = AttributesOf(*node().op);
  return *std::ranges::find(attributes, name, &Attribute::name);
}

}  // namespace plait::internal
