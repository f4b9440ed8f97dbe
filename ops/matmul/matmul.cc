#include "plait/ops/matmul/matmul.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/matmul/contraction.h"

namespace plait {
namespace internal {
namespace {

// The rules of any operator that is a contraction.
class Product : public Operator {
 public:
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Contraction labels = LabelsFor(node.in[0].shape, node.in[1].shape);
    return node.Follow(
        {.inputs = {labels.a, labels.b}, .outputs = {labels.result}, .running = true});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override;

  double MultiplyAdds(std::span<const Shape> in, const Shape& out) const override {
    const Contraction labels = LabelsFor(in[0], in[1]);
    int64_t depth = 1;
    for (int axis = 0; axis < Count(in[0]); ++axis) {
      if (std::ranges::count(labels.result, labels.a[axis]) == 0) depth *= in[0][axis];
    }
    return StepsFor(out, depth);
  }

  void Lower(Lowering& node) const override {
    std::deque<Relay> relays;
    std::vector<ContractionPiece> pieces;
    for (Piece& piece : node.pieces()) {
      const Operand result = piece.NewOutput();
      relays.push_back(IsFloat(result.dtype()) ? piece.relay() : Relay());
      pieces.push_back({piece.input(0), piece.input(1), result, &relays.back()});
    }
    EmitContraction(
        node.plan,
        LabelsFor(node.inputs[0]->distribution.shape(), node.inputs[1]->distribution.shape()),
        pieces);
  }

 protected:
  virtual Contraction LabelsFor(const Shape& a, const Shape& b) const = 0;
};

class Contract final : public Cloneable<Contract, Product> {
 public:
  Contract(const Labels& a, const Labels& b, const Labels& result)
      : a_(a.begin(), a.end()), b_(b.begin(), b.end()), result_(result.begin(), result.end()) {}

  OperatorInfo info() const override { return {"contract", "a, b"}; }
  Attributes attributes() override { return {{"a", &a_}, {"b", &b_}, {"result", &result_}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    DimExprs shape;
    for (const int64_t label : result_) {
      const bool in_a = std::ranges::count(a_, label) > 0;
      const std::vector<int64_t>& source = in_a ? a_ : b_;
      const auto axis = std::ranges::find(source, label) - source.begin();
      shape.push_back(label == kWhole ? 1 : in[in_a ? 0 : 1].shape[axis]);
    }
    return Types{{in[0].dtype, shape}};
  }

 private:
  Contraction LabelsFor(const Shape& /*a*/, const Shape& /*b*/) const override {
    return {{a_.begin(), a_.end()}, {b_.begin(), b_.end()}, {result_.begin(), result_.end()}};
  }

  std::vector<int64_t> a_, b_, result_;
};

// The gradient of an input is a contraction of the other two tensors. It sums over the axes that
// were broadcast, so a weight's gradient is never stored for each item of a batch.
absl::StatusOr<Gradients> Product::Gradient(const Backward& node) const {
  const Var a = node.inputs[0];
  const Var b = node.inputs[1];
  const Contraction labels = LabelsFor(TypeOf(a).shape, TypeOf(b).shape);
  Var dy = node.grads[0];
  if (dy.dtype() != a.dtype()) dy = cast(dy, a.dtype());
  return Gradients{Apply(Contract(labels.result, labels.b, labels.a), {dy, b}),
                   Apply(Contract(labels.a, labels.result, labels.b), {a, dy})};
}

class MatMul final : public Cloneable<MatMul, Product> {
 public:
  explicit MatMul(MatMulOptions options = {}) : options_(options) {}

  OperatorInfo info() const override {
    return {.name = "matmul",
            .inputs = "a, b",
            .summary = "The matrix product, by NumPy's rules.",
            .kind = Kind::kMatMul,
            .half_inputs = 2};
  }
  Attributes attributes() override {
    return {{"transpose_a", &options_.transpose_a},
            {"transpose_b", &options_.transpose_b},
            {"dtype", &options_.dtype}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const DimExprs& a = in[0].shape;
    const DimExprs& b = in[1].shape;
    ABSL_RETURN_IF_ERROR(RequireSameType(in, 0, 1));
    const auto refuse = [&](const auto&... why) {
      return BadInput("cannot multiply ", ToString(a), options_.transpose_a ? " transposed" : "",
                      " by ", ToString(b), options_.transpose_b ? " transposed" : "", ": ", why...);
    };
    if (a.empty() || b.empty()) return refuse("one is a scalar; use mul");
    if ((options_.transpose_a && a.size() == 1) || (options_.transpose_b && b.size() == 1)) {
      return refuse("a vector has no transpose");
    }
    const DimExpr& columns = a.end()[options_.transpose_a ? -2 : -1];
    const DimExpr& rows = b.end()[options_.transpose_b || b.size() == 1 ? -1 : -2];
    if (!in.MayEqual(columns, rows)) {
      return refuse("the inner sizes ", columns, " and ", rows, " differ");
    }
    absl::StatusOr<DimExprs> shape = in.Broadcast(BatchOf(a), BatchOf(b));
    if (!shape.ok()) return refuse("the leading axes do not broadcast");
    if (a.size() > 1) shape->push_back(a.end()[options_.transpose_a ? -1 : -2]);
    if (b.size() > 1) shape->push_back(b.end()[options_.transpose_b ? -2 : -1]);
    const DType dtype = options_.dtype.value_or(in[0].dtype);
    if (dtype != in[0].dtype && (!IsHalf(in[0].dtype) || dtype != DType::kF32)) {
      return BadInput("its dtype cannot be ", dtype, " for inputs of ", in[0].dtype);
    }
    return Types{{dtype, *std::move(shape)}};
  }

 private:
  template <class Size>
  static std::vector<Size> BatchOf(const std::vector<Size>& shape) {
    return {shape.begin(), shape.end() - std::min(Count(shape), 2)};
  }

  Contraction LabelsFor(const Shape& a, const Shape& b) const override {
    enum : uint8_t { kRow, kColumn, kDepth, kFirstBatch };
    const Shape batch = *BroadcastShapes(BatchOf(a), BatchOf(b));
    Contraction labels{.result = Consecutive(Count(batch), kFirstBatch)};
    labels.a = BroadcastLabels(BatchOf(a), batch, labels.result);
    labels.b = BroadcastLabels(BatchOf(b), batch, labels.result);
    labels.a.push_back(kDepth);
    labels.b.push_back(kDepth);
    if (a.size() > 1) {
      labels.a.insert(labels.a.end() - (options_.transpose_a ? 0 : 1), kRow);
      labels.result.push_back(kRow);
    }
    if (b.size() > 1) {
      labels.b.insert(labels.b.end() - (options_.transpose_b ? 1 : 0), kColumn);
      labels.result.push_back(kColumn);
    }
    return labels;
  }

  MatMulOptions options_;
};

}  // namespace

void RegisterMatmul(Builtins& builtins) { builtins.operators.Add(MatMul()); }

}  // namespace internal

Var matmul(Arg a, Arg b, MatMulOptions options) { return Apply(internal::MatMul(options), {a, b}); }

}  // namespace plait
