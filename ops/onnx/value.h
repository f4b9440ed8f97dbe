// The tensors of a model that is being imported.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/ops/onnx/size.h"

namespace plait::internal::onnx {

class Value {
 public:
  static Value Input(Graph& graph, const std::string& name, DType dtype, const Sizes& shape);
  // It becomes a param if it is a weight or large, and otherwise a constant.
  static Value Stored(Graph& graph, const std::string& name, const Tensor& tensor, bool is_weight);
  static Value Known(Graph& graph, DType dtype, Sizes shape, Sizes elements);
  // `var`, which was built from `sources`.
  static Value Computed(Var var, DType dtype, Sizes shape, const std::vector<Value>& sources);
  static Value Arange(Graph& graph, const Size& count);

  Graph& graph() const { return *state_->graph; }
  DType dtype() const { return state_->dtype; }
  const Sizes& shape() const { return state_->shape; }
  int rank() const { return Count(shape()); }
  const Size& size(int64_t axis) const { return shape()[Axis(axis)]; }
  int Axis(int64_t axis) const;
  Var var() const;

  const std::optional<Sizes>& elements() const { return state_->elements; }
  const std::optional<Tensor>& tensor() const { return state_->tensor; }
  std::optional<double> number() const;  // If it is one constant.

  // Whether it depends on no input and no named dim, so that it can be computed now.
  bool fixed() const { return state_->fixed; }
  // These refuse a value that needs a run.
  Tensor Evaluate() const;
  Sizes ToSizes() const;
  std::vector<int64_t> ToIntegers() const;

  // A scalar of the same type.
  Value Scalar(double value) const;

  // A weight as a param of another shape. Nodes that read the old one must be dead.
  Value Redeclared(const Shape& shape) const;

 private:
  struct State {
    Graph* graph;
    DType dtype;
    Sizes shape;
    bool fixed = false;
    Var var;  // Made when first needed.
    std::optional<Sizes> elements;
    std::optional<Tensor> tensor;
    std::string param;
  };

  explicit Value(State state) : state_(std::make_shared<State>(std::move(state))) {}
  Var Materialise() const;

  std::shared_ptr<State> state_;
};

using Values = std::vector<Value>;

// The tensors whose elements are followed.
inline constexpr int64_t kMostTracked = 64;
constexpr bool IsTracked(DType dtype) {
  return dtype == DType::kI64 || dtype == DType::kI32 || dtype == DType::kBool;
}

// Drops the nodes and params that no output needs.
void DropUnused(Program& program);

}  // namespace plait::internal::onnx
