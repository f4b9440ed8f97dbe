// The rules that translate ONNX's operators, and what they see of a node.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "plait/ops/onnx/model.h"
#include "plait/ops/onnx/obstacles.h"
#include "plait/ops/onnx/operations.h"
#include "plait/ops/onnx/tensors.h"
#include "plait/ops/quantize/quantize.h"

namespace plait::internal::onnx {

// What is known of the model up to the node that is being translated.
struct Scope {
  const Value& Find(const std::string& name) const;
  void Define(const std::string& name, const Value& value);

  int64_t opset;
  const std::string& path;
  Graph graph = Graph();
  std::unordered_map<std::string, Value> values;
  // Obstacles kept these values from being made. Each says whether it would have varied.
  std::unordered_map<std::string, bool> missing;
  std::unordered_map<std::string, const ModelNode*> makers;
  // This counts over the whole model. A node that reads only a shape does not count.
  std::unordered_map<std::string, int> readers;
  // Nodes that read the same initializers in the same way share a packed matrix.
  std::map<std::string, Quantized<Var>> matrices;
  // Each initializer went into this many of those.
  std::map<std::string, int> packings;
  Obstacles obstacles;
  int depth = 0;            // The node is nested in this many others.
  int64_t nested_work = 0;  // This counts the runs of subgraphs, and their nodes.
};

struct NodeContext {
  NodeContext(Scope& scope, const ModelNode& node);

  bool has(int input) const { return input < Count(inputs) && inputs[input]; }
  const Value& operator[](int input) const;
  // This is the only way to an input that may be a sequence.
  const Value& Any(int input) const;
  Values all() const;
  // Returns the same node, with these inputs in place of those that it has.
  NodeContext With(const Values& given) const;
  Values given() const;
  bool wants(int output) const {
    return output < Count(node.outputs) && !node.outputs[output].empty();
  }
  // Returns the node that makes an input, if it is of this kind. A rule that finds a better form
  // for several nodes reads their inputs, and what their own rules built is dropped.
  std::optional<NodeContext> Maker(int input, std::string_view op) const;

  template <class T>
  std::optional<T> Find(std::string_view name) const {
    const auto found = node.attributes.find(name);
    if (found == node.attributes.end()) return std::nullopt;
    if (!std::holds_alternative<T>(found->second)) {
      Refuse("attribute ", name, " has the wrong type");
    }
    return std::get<T>(found->second);
  }
  int64_t Int(std::string_view name, std::optional<int64_t> fallback = std::nullopt) const;
  bool Flag(std::string_view name, bool fallback = false) const {
    return Int(name, fallback ? 1 : 0) != 0;
  }
  double Float(std::string_view name, double fallback) const {
    return Find<double>(name).value_or(fallback);
  }
  std::string Word(std::string_view name, const char* fallback) const {
    return Find<std::string>(name).value_or(fallback);
  }
  // Returns a list that is an attribute before the opset `moved`, and an input from then on.
  std::optional<std::vector<int64_t>> Ints(std::string_view name, int64_t moved, int input) const;

  Scope& scope;
  Graph& graph;
  const ModelNode& node;
  int64_t opset;
  std::vector<std::optional<Value>> inputs;
};

// The three lists are words that say what is supported, so that a node can be judged even if its
// inputs could not be made.
struct Rule {
  std::string_view op;
  Values (*translate)(const NodeContext&);
  // Any other attribute is refused, since it might change the result. "mode=a|b" allows only
  // those values.
  std::string_view attributes;
  // If these are not empty, they name every place, or end in "...". "!name" is refused, and the
  // input "=name" must follow from shapes and constants.
  std::string_view inputs;
  std::string_view outputs;
};

using Rules = std::vector<Rule>;

// This defines a rule that gives one value.
#define PLAIT_RULE(...) [](const NodeContext& n) { return Values{__VA_ARGS__}; }

Rules ActivationRules();
Rules AttentionRules();
Rules ControlRules();
Rules ConvRules();
Rules IndexRules();
Rules LayerRules();
Rules MathRules();
Rules QuantizeRules();
Rules ReduceRules();
Rules ResizeRules();
Rules SequenceRules();
Rules ShapeRules();

}  // namespace plait::internal::onnx
