// The tensors of a model that is being imported.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/graph/dims/dim_expr.h"
#include "plait/graph/ir/graph.h"
#include "plait/ops/onnx/refusal.h"

namespace plait::internal::onnx {

class Value;
struct Fraction;
using Values = std::vector<Value>;

// Adds the node that reads these vars.
using Build = std::function<Var(const std::vector<Var>&)>;

// An ONNX operator on a half type rounds once, however many nodes spell it. So a half value that
// was rounded keeps its f32 original until its operator ends, and further arithmetic reads that.
// Both forms are built, and the one that nothing reads is dropped. Data that only moves, and
// arithmetic of a single node, thus stay in their own type.
class Value {
 public:
  static Value Input(Graph& graph, const std::string& name, DType dtype, const DimExprs& shape);
  // It becomes a param if it is a weight or large, and otherwise a constant.
  static Value Stored(Graph& graph, const std::string& name, const Tensor& tensor, bool is_weight);
  static Value Known(Graph& graph, DType dtype, DimExprs shape, DimExprs elements);
  static Value Arange(Graph& graph, const DimExpr& count);
  // It holds integers of `dtype`, or of 4 bits, that were worked out as the f32 values `levels`.
  static Value Quantized(DType dtype, bool four_bits, const Value& levels);
  // It holds f64 values that depend on named dims, and are worked out as these f32 values.
  static Value Double(const Value& approximation);
  // A sequence exists only while the model is imported.
  static Value Sequence(Graph& graph, Values items);
  // The remaining three take their type from the var that `build` returns.
  // This is for a node that moves, picks or compares elements, and so never rounds.
  static Value Exact(const Values& sources, const Build& build);
  // This is for a node that does arithmetic.
  static Value Computed(const Values& sources, const Build& build);
  // This is for a node that reads the sources just as they are.
  static Value Built(const Values& sources, const Build& build);

  Graph& graph() const { return *state_->graph; }
  DType dtype() const { return state_->dtype; }
  const DimExprs& shape() const { return state_->shape; }
  int rank() const { return Count(shape()); }
  const DimExpr& size(int64_t axis) const { return shape()[Axis(axis)]; }
  int Axis(int64_t axis) const;
  Var var() const;

  const std::optional<DimExprs>& elements() const { return state_->elements; }
  const std::optional<Tensor>& tensor() const { return state_->tensor; }
  std::optional<double> number() const;  // It has a value if this is one constant.
  // It is null unless these are floats that follow from named dims, and are known exactly.
  const Fraction* fraction() const { return fraction_.get(); }
  Value WithFraction(const Fraction& fraction) const;
  // These are null unless the value came from `Double`, or from `Sequence`.
  const Value* approximation() const { return state_->approximation.get(); }
  const Values* items() const { return state_->items.get(); }

  bool has_unrounded() const { return unrounded_ != nullptr; }
  Value WithUnrounded(const Value& original) const;
  Value Rounded() const;  // It forgets the original.
  Value Wide() const;     // A half type becomes f32.

  bool is_weight() const { return tensor() && !fixed(); }
  // The dtype is then i8 or u8.
  bool four_bits() const { return state_->four_bits; }
  Value InFourBits() const;
  // It is null unless the value came from `Quantized`.
  const Value* levels() const { return state_->levels.get(); }
  bool has_graph_type() const { return IsGraphType(dtype()) && !four_bits() && items() == nullptr; }
  // Returns a stored tensor of a type that graphs lack as f32 or i64 under the same name.
  Value InGraphType() const;

  // Returns whether it depends on no input, weight or named dim, so that it can be computed now.
  bool fixed() const { return state_->fixed; }
  // Returns whether it depends on the elements of an input or a weight.
  bool varies() const { return state_->varies; }
  // These refuse a value that needs a run.
  Tensor Evaluate() const;
  DimExprs ToSizes() const;
  std::vector<int64_t> ToIntegers() const;

  // Returns a scalar of the same type.
  Value Scalar(double value) const;

  // Returns a weight as a param of another shape. Nodes that read the old one must be dead.
  Value Redeclared(const Shape& shape) const;
  // Declares a number as the size of an axis of an input, which no node may have read.
  void FixSize(int axis, int64_t size) const;

 private:
  struct State {
    Graph* graph;
    DType dtype;
    DimExprs shape;
    bool fixed = false;
    Var var;  // It is made when first needed.
    std::optional<DimExprs> elements;
    std::optional<Tensor> tensor;
    std::string param;
    std::shared_ptr<const Value> in_graph_type;  // It is made when first needed.
    bool four_bits = false;
    std::shared_ptr<const Value> levels;
    std::shared_ptr<const Value> approximation;
    std::shared_ptr<const Values> items;
    bool varies = false;
  };

  explicit Value(State state);
  Var Materialise() const;
  [[noreturn]] void RefuseType() const;

  std::shared_ptr<State> state_;
  std::shared_ptr<const Value> unrounded_;
  std::shared_ptr<const Fraction> fraction_;
};

// Both are i64 values of one shape whose elements are known. Denominators are never negative.
struct Fraction {
  Value numerator;
  Value denominator;
};

// Refuses a size that has no value.
inline DimExpr Must(DimExpr size) {
  if (!size.status().ok()) {
    Refuse("its arithmetic on shapes fails: ", size.status().message(),
           absl::IsResourceExhausted(size.status()) ? "; export the model with fixed sizes" : "");
  }
  return size;
}

// Returns the number of elements along these axes.
inline DimExpr Product(const DimExprs& shape, int begin, int end) {
  return ElementCount(std::span(shape).subspan(begin, std::max(end - begin, 0)));
}

// A constant of more elements is held as a param.
inline constexpr int64_t kLongestConstant = 256;

// The importer follows the elements of small integer tensors.
inline constexpr int64_t kMostTracked = 64;
constexpr bool IsTracked(DType dtype) {
  return dtype == DType::kI64 || dtype == DType::kI32 || dtype == DType::kBool;
}

// Returns how many elements a shape has, if they are few enough to follow.
std::optional<int64_t> TrackedCount(const DimExprs& shape);

// Drops the nodes and params that no output needs.
void DropUnused(Program& program);

}  // namespace plait::internal::onnx
