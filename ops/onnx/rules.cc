#include "plait/ops/onnx/rules.h"

#include <algorithm>

#include <absl/strings/str_join.h>

namespace plait::internal::onnx {

const Value& Scope::Find(const std::string& name) const {
  const auto found = values.find(name);
  if (found == values.end()) Refuse("it reads \"", name, "\", which nothing before it makes");
  return found->second;
}

NodeContext::NodeContext(Scope& scope, const ModelNode& node)
    : scope(scope), graph(scope.graph), node(node), opset(scope.opset) {
  for (const std::string& name : node.inputs) {
    inputs.push_back(name.empty() ? std::nullopt : std::optional(scope.Find(name)));
  }
}

const Value& NodeContext::operator[](int input) const {
  if (!has(input)) Refuse("it lacks input ", input);
  return inputs[input].value();  // NOLINT(*-optional-access)
}

Values NodeContext::all() const {
  Values values = {(*this)[0]};
  for (int input = 1; input < Count(inputs); ++input) values.push_back((*this)[input]);
  return values;
}

std::optional<NodeContext> NodeContext::Maker(int input, std::string_view op) const {
  const auto maker = has(input) ? scope.makers.find(node.inputs[input]) : scope.makers.end();
  if (maker == scope.makers.end() || maker->second->op != op) return std::nullopt;
  return NodeContext(scope, *maker->second);
}

void NodeContext::RefuseInputs(int first, std::initializer_list<std::string_view> names) const {
  for (int input = first; input < Count(inputs); ++input) {
    if (!has(input)) continue;
    if (input - first >= Count(names)) Refuse("input ", input, " is not supported");
    Refuse("the input ", names.begin()[input - first], " is not supported");
  }
}

void NodeContext::RequireDefault(std::string_view name, int64_t value) {
  if (const int64_t given = Int(name, value); given != value) {
    Refuse(name, " ", given, " is not supported (only ", value, ")");
  }
}

int64_t NodeContext::Int(std::string_view name, std::optional<int64_t> fallback) {
  if (const std::optional<int64_t> value = Find<int64_t>(name)) return *value;
  if (!fallback) Refuse("it lacks the attribute ", name);
  return *fallback;
}

std::string NodeContext::Word(std::string_view name,
                              std::initializer_list<std::string_view> supported) {
  std::string word = Find<std::string>(name).value_or(std::string(*supported.begin()));
  if (std::ranges::count(supported, word) == 0) {
    Refuse(name, " \"", word, "\" is not supported (only ", absl::StrJoin(supported, ", "), ")");
  }
  return word;
}

std::optional<std::vector<int64_t>> NodeContext::Ints(std::string_view name, int64_t moved,
                                                      int input) {
  if (opset < moved) return Find<std::vector<int64_t>>(name);
  return has(input) ? std::optional((*this)[input].ToIntegers()) : std::nullopt;
}

}  // namespace plait::internal::onnx
