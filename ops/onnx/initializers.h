// Tells a model's weights from the constants that exporters store beside them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "plait/ops/onnx/model.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait::internal::onnx {

// A weight becomes a param, which can be replaced and trained. A constant is folded into shapes and
// matched by fusion. ONNX does not say which is which, and only a weight that is taken for a
// constant gives wrong results, so an initializer is a weight unless something shows otherwise.
class Initializers {
 public:
  explicit Initializers(const Model& model);

  bool IsWeight(const std::string& name, const Tensor& tensor) const;

 private:
  using Nodes = std::vector<const ModelNode*>;

  const Nodes& ReadersOf(std::string_view value) const;
  bool IsPartOfFormula(std::string_view name, double number) const;
  bool Leads(const ModelNode& node, std::span<const std::string_view> path) const;

  std::unordered_map<std::string_view, Nodes> readers_;
  std::unordered_map<std::string_view, const ModelNode*> makers_;
  std::unordered_set<std::string_view> inputs_;
  std::unordered_set<std::string_view> deciding_shapes_;
};

}  // namespace plait::internal::onnx
