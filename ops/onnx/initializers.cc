#include "plait/ops/onnx/initializers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "plait/ops/onnx/subgraphs.h"
#include "plait/ops/onnx/support.h"

namespace plait::internal::onnx {
namespace {

using Sources = std::unordered_multimap<std::string_view, std::string_view>;

// Notes which values the elements of each output are made from. A subgraph's outputs end with those
// of its node, and a loop's body takes the inputs of its node, or its own outputs.
void AddSources(const ModelNode& node, Sources& sources) {
  for (const ModelGraph& graph : node.subgraphs) {
    for (int i = 1; i <= std::min(Count(node.outputs), Count(graph.outputs)); ++i) {
      sources.emplace(node.outputs.end()[-i], graph.outputs.end()[-i]);
    }
    for (int i = 2;
         i < std::min({Count(graph.inputs), Count(node.inputs), Count(graph.outputs) + 1}); ++i) {
      sources.emplace(graph.inputs[i].name, node.inputs[i]);
      sources.emplace(graph.inputs[i].name, graph.outputs[i - 1]);
      if (i - 2 < Count(node.outputs)) sources.emplace(node.outputs[i - 2], node.inputs[i]);
    }
  }
  for (int i = 0; i < Count(node.inputs) && node.subgraphs.empty(); ++i) {
    if (!ReadsElements(node.op, i)) continue;
    for (const std::string& output : node.outputs) sources.emplace(output, node.inputs[i]);
  }
}

// PyTorch's exporters, and the tools that fold Constant nodes, give literals such names.
bool IsMadeUp(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("_0123456789") + 1);
  return (stem == "val" && stem != name) || stem == "clone" || stem.starts_with("scalar_tensor") ||
         absl::StrContains(name, "/Constant");
}

// A number in the form of one of the fusion patterns. The path starts at the node that reads
// it, and each step goes on to a reader of the result (>) or back to the maker of an input (<).
struct FormulaNumber {
  double value;
  std::string_view path;
};

constexpr auto kFormulaNumbers = std::to_array<FormulaNumber>({
    {2, "Pow >ReduceMean >Add >Sqrt"},
    {0, "Add <ReduceMean >Add >Sqrt"},  // This is epsilon.
    {1, "Div <Sqrt <Add <ReduceMean"},
    {1.41421, "Div >Erf"},
    {0.70711, "Mul >Erf"},
    {3, "Pow >Mul >Add >Mul >Tanh"},
    {0.04472, "Mul >Add >Mul >Tanh"},
    {0.79788, "Mul >Tanh >Add >Mul"},
    {1, "Add <Erf <Div|Mul"},
    {1, "Add <Tanh <Mul <Add <Mul <Pow|Mul"},
    {0.5, "Mul <Add <Erf <Div|Mul"},
    {0.5, "Mul <Mul <Add <Erf <Div|Mul"},
    {0.5, "Mul >Mul <Add <Erf <Div|Mul"},
    {0.5, "Mul <Add <Tanh <Mul <Add <Mul <Pow|Mul"},
    {0.5, "Mul <Mul <Add <Tanh <Mul <Add <Mul <Pow|Mul"},
    {0.5, "Mul >Mul <Add <Tanh <Mul <Add <Mul <Pow|Mul"},
    {0, "Where <IsNaN <Softmax"},
});

}  // namespace

Initializers::Initializers(const Model& model) {
  for (const ModelInput& input : model.inputs) inputs_.insert(input.name);
  Sources sources;
  std::vector<std::string_view> deciding;
  ForEachNode(model, [&](const ModelNode& node) {
    AddSources(node, sources);
    for (const std::string& output : node.outputs) {
      if (!output.empty()) makers_[output] = &node;
    }
    for (int i = 0; i < Count(node.inputs); ++i) {
      readers_[node.inputs[i]].push_back(&node);
      if (DecidingInput(node.op, i)) deciding.push_back(node.inputs[i]);
    }
    for (const ModelGraph& body : node.subgraphs) {
      if (node.op == "Loop" && !body.outputs.empty()) deciding.push_back(body.outputs[0]);
    }
  });
  while (!deciding.empty()) {
    const std::string_view name = deciding.back();
    deciding.pop_back();
    if (name.empty() || !deciding_shapes_.insert(name).second) continue;
    const auto [first, last] = sources.equal_range(name);
    for (auto source = first; source != last; ++source) deciding.push_back(source->second);
  }
}

bool Initializers::IsWeight(const std::string& name, const Tensor& tensor) const {
  if (deciding_shapes_.contains(name)) return false;
  if (inputs_.contains(name)) return true;
  if (IsTracked(tensor.dtype())) return tensor.size() > 1 && !IsMadeUp(name);
  const auto casts = [](const ModelNode* node) { return node->op.starts_with("Cast"); };
  if (tensor.dtype() == DType::kF64 && !std::ranges::all_of(ReadersOf(name), casts)) return false;
  if (!tensor.shape().empty()) return true;
  const double number = *Must(Cast(tensor, DType::kF64)).data<double>();
  return !std::isinf(number) && !IsMadeUp(name) && !IsPartOfFormula(name, number);
}

const Initializers::Nodes& Initializers::ReadersOf(std::string_view value) const {
  static const Nodes kNobody;
  const auto found = readers_.find(value);
  return found == readers_.end() ? kNobody : found->second;
}

bool Initializers::IsPartOfFormula(std::string_view name, double number) const {
  constexpr double kTolerance = 0x1p-8;  // It covers the rounding of bf16, and any epsilon.
  return std::ranges::any_of(kFormulaNumbers, [&](const FormulaNumber& known) {
    if (!(std::abs(number - known.value) <= kTolerance)) return false;
    const std::vector<std::string_view> path = absl::StrSplit(known.path, ' ');
    return std::ranges::any_of(ReadersOf(name),
                               [&](const ModelNode* reader) { return Leads(*reader, path); });
  });
}

bool Initializers::Leads(const ModelNode& node, std::span<const std::string_view> path) const {
  const std::vector<std::string_view> kinds = absl::StrSplit(path[0], absl::ByAnyChar("<>|"));
  if (std::ranges::count(kinds, node.op) == 0) return false;
  if (path.size() == 1) return true;
  const auto leads = [&](const ModelNode* next) { return Leads(*next, path.subspan(1)); };
  if (path[1].starts_with('>')) {
    return !node.outputs.empty() && std::ranges::any_of(ReadersOf(node.outputs[0]), leads);
  }
  return std::ranges::any_of(node.inputs, [&](const std::string& input) {
    const auto maker = makers_.find(input);
    return maker != makers_.end() && leads(maker->second);
  });
}

}  // namespace plait::internal::onnx
