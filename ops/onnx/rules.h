// The rules that translate ONNX's operators, and what they see of a node.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "plait/ops/onnx/model.h"
#include "plait/ops/onnx/operations.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/onnx/tensors.h"
#include "plait/ops/quantize/quantize.h"

namespace plait::internal::onnx {

// What is known of the model up to the node that is being translated.
struct Scope {
  const Value& Find(const std::string& name) const;

  int64_t opset;
  const std::string& path;
  Graph graph = Graph();
  std::unordered_map<std::string, Value> values;
  std::unordered_map<std::string, const ModelNode*> makers;
  // This counts over the whole model. A node that reads only a shape does not count.
  std::unordered_map<std::string, int> readers;
  // Nodes that read the same initializers in the same way share a packed matrix.
  std::map<std::string, Quantized<Var>> matrices;
  // Each initializer went into this many of those.
  std::map<std::string, int> packings;
};

struct NodeContext {
  NodeContext(Scope& scope, const ModelNode& node);

  bool has(int input) const { return input < Count(inputs) && inputs[input]; }
  const Value& operator[](int input) const;
  Values all() const;
  bool wants(int output) const {
    return output < Count(node.outputs) && !node.outputs[output].empty();
  }
  // Returns the node that makes an input, if it is of this kind. A rule that finds a better form
  // for several nodes reads their inputs, and what their own rules built is dropped.
  std::optional<NodeContext> Maker(int input, std::string_view op) const;
  // Refuses any input from `first` on. The names are for the message.
  void RefuseInputs(int first, std::initializer_list<std::string_view> names) const;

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
  // Refuses any value of an attribute but its default.
  void RequireDefault(std::string_view name, int64_t value = 0);
  void Ignore(std::string_view name) { asked.insert(name); }

  Scope& scope;
  Graph& graph;
  const ModelNode& node;
  int64_t opset;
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
Rules ConvRules();
Rules AttentionRules();
Rules QuantizeRules();

}  // namespace plait::internal::onnx
