#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

const Value& Scope::Find(const std::string& name) const {
  const auto found = values.find(name);
  if (found != values.end()) return found->second;
  if (missing.contains(name)) throw Blocked();
  Refuse("it reads \"", name, "\", which nothing before it makes");
}

void Scope::Define(const std::string& name, const Value& value) {
  if (!values.emplace(name, value).second) Refuse("\"", name, "\" is defined twice");
}

NodeContext::NodeContext(Scope& scope, const ModelNode& node)
    : scope(scope), graph(scope.graph), node(node), opset(scope.opset) {
  for (const std::string& name : node.inputs) {
    inputs.push_back(name.empty() ? std::nullopt : std::optional(scope.Find(name)));
  }
}

const Value& NodeContext::operator[](int input) const {
  if (Any(input).items() != nullptr) {
    Refuse("input ", input, " is a sequence, but must be a tensor");
  }
  return Any(input);
}

const Value& NodeContext::Any(int input) const {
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

Values NodeContext::given() const {
  Values values;
  for (const std::optional<Value>& input : inputs) {
    if (input) values.push_back(*input);
  }
  return values;
}

NodeContext NodeContext::With(const Values& given) const {
  NodeContext other = *this;
  for (auto next = given.begin(); std::optional<Value>& input : other.inputs) {
    if (input) input = *next++;
  }
  return other;
}

int64_t NodeContext::Int(std::string_view name, std::optional<int64_t> fallback) const {
  if (const std::optional<int64_t> value = Find<int64_t>(name)) return *value;
  if (!fallback) Refuse("it lacks the attribute ", name);
  return *fallback;
}

std::optional<std::vector<int64_t>> NodeContext::Ints(std::string_view name, int64_t moved,
                                                      int input) const {
  if (opset < moved) return Find<std::vector<int64_t>>(name);
  if (node.attributes.contains(name)) {
    Refuse("attribute ", name, " is not supported in opset ", opset);
  }
  return has(input) ? std::optional((*this)[input].ToIntegers()) : std::nullopt;
}

}  // namespace plait::internal::onnx
