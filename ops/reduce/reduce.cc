#include "plait/ops/reduce/reduce.h"

#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/reduce/reduction.h"

namespace plait {
namespace internal {
namespace {

class Sum final : public Cloneable<Sum, Reduction> {
 public:
  OperatorInfo info() const override { return {"sum", "x", "The sum over some axes, or all."}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    if (options.dtype == DType::kBool) return BadInput("its dtype cannot be ", DType::kBool);
    return ResultOf(in[0], IsFloat(in[0].dtype) ? in[0].dtype : DType::kI64);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const DType from = node.in[0].dtype;
    const DType to = node.out[0].dtype;
    // Partial integers add up only modulo their own width.
    return PlaceSum(node, /*linear=*/from == to || (IsFloat(from) && IsFloat(to)));
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var x = node.inputs[0];
    return Gradients{Broadcast(cast(node.grads[0], x.dtype()), x, options)};
  }

  void LowerPiece(Piece& piece) const override { LowerSum(piece, /*divisor=*/1); }
};

class SpreadOp final : public Cloneable<SpreadOp, Reduction> {
 public:
  OperatorInfo info() const override {
    return {.name = "spread", .inputs = "reduced, like", .unread_inputs = {1, 2}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{{in[0].dtype, in[1].shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Reduced reduced = For(node.in[1].shape);
    return node.Follow({{reduced.result_labels(), reduced.x_labels()}, {reduced.x_labels()}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{sum(node.grads[0], options)};
  }

  void LowerPiece(Piece& piece) const override {
    const Shape shape = piece.output_box(0).shape;
    piece.SetOutput(
        piece.plan().Reshape(piece.input(0), For(shape).WithOnes(shape)).Broadcast(shape));
  }
};

}  // namespace

Var Broadcast(Var reduced, Var like, const ReduceOptions& options) {
  return Apply(With<SpreadOp>({options.axes, options.keepdims}), {reduced, like});
}

Var Unbroadcast(Var gradient, const Shape& shape) {
  const Shape full = TypeOf(gradient).shape;
  const int added = Count(full) - Count(shape);
  std::vector<int64_t> stretched;
  std::vector<int64_t> leading;
  for (int axis = 0; axis < Count(full); ++axis) {
    if (axis < added) {
      leading.push_back(axis);
    } else if (full[axis] != shape[axis - added]) {
      stretched.push_back(axis - added);
    }
  }
  if (!leading.empty()) gradient = sum(gradient, {.axes = leading});
  return stretched.empty() ? gradient : sum(gradient, {.axes = stretched, .keepdims = true});
}

void RegisterReduce(Builtins& builtins) { builtins.operators.Add(Sum()); }

}  // namespace internal

Var sum(Arg x, ReduceOptions options) {
  return Apply(internal::With<internal::Sum>(std::move(options)), {x});
}

}  // namespace plait
