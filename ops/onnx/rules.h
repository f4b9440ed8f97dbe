// The rules that translate ONNX's operators, and what they see of a node.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "plait/ops/onnx/model.h"
#include "plait/ops/onnx/operations.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/onnx/tensors.h"

namespace plait::internal::onnx {

struct NodeContext {
  bool has(int input) const { return input < Count(inputs) && inputs[input]; }
  const Value& operator[](int input) const;
  Values all() const;
  bool wants(int output) const {
    return output < Count(node.outputs) && !node.outputs[output].empty();
  }

  // An attribute that no rule asks for is refused, since it might have changed the result.
  template <class T>
  std::optional<T> Find(std::string_view name) {
    const auto found = node.attributes.find(name);
    if (found == node.attributes.end()) return std::nullopt;
    if (!std::holds_alternative<T>(found->second)) {
      Refuse("attribute ", name, " has the wrong type");
    }
    asked.insert(found->first);
    return std::get<T>(found->second);
  }
  int64_t Int(std::string_view name, std::optional<int64_t> fallback = std::nullopt);
  bool Flag(std::string_view name, bool fallback = false) {
    return Int(name, fallback ? 1 : 0) != 0;
  }
  double Float(std::string_view name, double fallback) {
    return Find<double>(name).value_or(fallback);
  }
  // Returns one of `supported`, of which the first is the default.
  std::string Word(std::string_view name, std::initializer_list<std::string_view> supported);
  // Returns a list that is an attribute before the opset `moved`, and an input from then on.
  std::optional<std::vector<int64_t>> Ints(std::string_view name, int64_t moved, int input);
  void Ignore(std::string_view name) { asked.insert(name); }

  Graph& graph;
  const ModelNode& node;
  int64_t opset;
  const std::string& path;
  std::vector<std::optional<Value>> inputs;
  std::set<std::string_view> asked;
};

using Rule = Values (*)(NodeContext&);
using Rules = std::map<std::string_view, Rule>;

// This defines a rule that gives one value.
#define PLAIT_RULE(...) [](NodeContext& n) { return Values{__VA_ARGS__}; }

Rules MathRules();
Rules ShapeRules();
Rules IndexRules();
Rules LayerRules();

}  // namespace plait::internal::onnx
