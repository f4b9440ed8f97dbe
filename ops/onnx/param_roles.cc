#include "plait/ops/onnx/param_roles.h"

#include <algorithm>
#include <array>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "plait/ops/onnx/subgraphs.h"
#include "plait/ops/onnx/tensors.h"
#include "plait/runtime/base/status.h"

namespace plait::internal::onnx {
namespace {

class ParamRoles {
 public:
  explicit ParamRoles(const Model& model) {
    for (const StoredValue& stored : model.initializers) initializers_.insert(stored.name);
    ForEachNode(model, [&](const ModelNode& node) {
      for (int i = 0; const std::string& input : node.inputs) uses_[input].push_back({&node, i++});
    });
    // A line is like "p_fc_weight: PARAMETER target='fc.weight'".
    for (const std::string_view line : absl::StrSplit(model.signature, '\n')) {
      const std::vector<std::string_view> parts = absl::StrSplit(line, '\'');
      if (parts.size() > 2) is_parameter_[parts[1]] |= absl::StrContains(parts[0], " PARAMETER ");
    }
  }

  // An exporter makes up a name for whatever it computes in advance. That is a weight if a layer
  // reads it as one, since a Linear's matrix is transposed, and a Conv's takes in its batch norm.
  void Assign(Declaration& param) const {
    const bool stored = initializers_.contains(param.name);
    if (stored && !IsMadeUp(param.name)) {
      param.buffer = IsBuffer(param.name);
    } else if (const Use* use = stored ? UseAsWeight(param) : nullptr) {
      const std::string module = ModuleOf(*use->node);
      if (!module.empty()) param.alias = module + (use->input == 1 ? ".weight" : ".bias");
    } else {
      param.buffer = true;
    }
  }

  // Pairs each initializer with those that were folded from the same parameter. In a file that
  // records no folds, any initializer with a made-up name may be from any parameter.
  std::multimap<std::string, std::string> FindSharedSources(const Model& model) const {
    std::map<std::string_view, std::vector<const StoredValue*>> made_of;
    std::multimap<std::string, std::string> constants_from;
    for (const StoredValue& stored : model.initializers) {
      if (WideningOfCode(stored.type) || !IsFloat(DTypeOfCode(stored.type))) continue;
      if (model.folded_from.empty() && IsMadeUp(stored.name)) {
        constants_from.emplace("", stored.name);
      }
      const auto listed = model.folded_from.find(stored.name);
      // A list is like "['fc.weight', 'val_1']".
      const std::string& sources = listed == model.folded_from.end() ? stored.name : listed->second;
      for (const std::string_view source : absl::StrSplit(sources, '\'')) {
        const auto known = is_parameter_.find(source);
        if (known != is_parameter_.end() && known->second) made_of[source].push_back(&stored);
      }
    }
    for (const auto& [source, all] : made_of) {
      for (const StoredValue* one : all) {
        for (const StoredValue* other : all) {
          if (other != one && other->name != source) constants_from.emplace(one->name, other->name);
        }
      }
    }
    return constants_from;
  }

 private:
  struct Use {
    const ModelNode* node;
    int input;
  };

  std::span<const Use> UsesOf(std::string_view value) const {
    const auto found = uses_.find(value);
    return found == uses_.end() ? std::span<const Use>() : found->second;
  }

  bool IsMadeUp(std::string_view name) const {
    if (is_parameter_.contains(name)) return false;
    const std::string_view stem = name.substr(0, name.find_last_not_of("_0123456789") + 1);
    return stem.empty() || (stem != name && (stem == "val" || stem == "_v")) ||
           name.starts_with("onnx::") || name.starts_with('/') ||
           (!is_parameter_.empty() && !absl::StrContains(name, '.'));
  }

  bool IsBuffer(std::string_view name) const {
    if (const auto listed = is_parameter_.find(name); listed != is_parameter_.end()) {
      return !listed->second;
    }
    constexpr std::array kUsualNames = {"running_mean", "running_var", "inv_freq"};
    const auto is_statistic = [](const Use& use) {
      return use.node->op == "BatchNormalization" && use.input > 2;
    };
    return std::ranges::any_of(kUsualNames, [&](auto usual) { return name.ends_with(usual); }) ||
           std::ranges::any_of(UsesOf(name), is_statistic);
  }

  const Use* UseAsWeight(const Declaration& param) const {
    for (const Use& use : UsesOf(param.name)) {
      const std::string& op = use.node->op;
      const bool is_layer = op == "Gemm" || op == "Conv" || op == "ConvTranspose" ||
                            (op == "MatMul" && param.shape.size() == 2);
      if (is_layer && use.input > 0) return &use;
    }
    return nullptr;
  }

  // Returns the path of the PyTorch module that a node is in, or else nothing.
  std::string ModuleOf(const ModelNode& node) const {
    // The scopes are like "['', 'block', 'block.fc', 'linear']", and end with the node itself.
    if (const std::vector<std::string> quoted = absl::StrSplit(node.scopes, '\'');
        quoted.size() > 4) {
      return quoted[quoted.size() - 4];
    }
    if (node.outputs.empty()) return "";
    for (const auto& [next, input] : UsesOf(node.outputs[0])) {
      if (next->op != "Add" || next->inputs.size() != 2) continue;
      std::string_view other = next->inputs[1 - input];
      if (initializers_.contains(other) && absl::ConsumeSuffix(&other, ".bias")) {
        return std::string(other);
      }
    }
    // The older exporter names the result "/blocks.0/mlp/mlp.1/MatMul_output_0", where the child of
    // a Sequential repeats its parent's name.
    if (!node.outputs[0].starts_with('/')) return "";
    const std::vector<std::string> steps = absl::StrSplit(node.outputs[0], '/');
    std::string path;
    for (size_t i = 1; i + 1 < steps.size(); ++i) {
      if (i + 2 < steps.size() && steps[i + 1].starts_with(steps[i] + ".")) continue;
      absl::StrAppend(&path, path.empty() ? "" : ".", steps[i]);
    }
    return path;
  }

  std::unordered_set<std::string_view> initializers_;
  std::unordered_map<std::string_view, std::vector<Use>> uses_;
  std::unordered_map<std::string_view, bool> is_parameter_;
};

}  // namespace

void AssignRoles(const Model& model, Program& program) {
  const ParamRoles roles(model);
  for (Declaration& param : program.params.declared) {
    if (IsFloat(param.dtype)) roles.Assign(param);
  }
  program.constants_from = roles.FindSharedSources(model);
}

}  // namespace plait::internal::onnx
