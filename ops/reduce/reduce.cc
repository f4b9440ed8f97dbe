#include "plait/ops/reduce/reduce.h"

#include <limits>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/ops/builtin.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// What the options mean for an x of some shape.
class Reduced {
 public:
  static absl::StatusOr<Reduced> Of(const ReduceOptions& options, const Shape& shape) {
    Reduced reduced(shape, options.keepdims);
    if (!options.axes) {
      reduced.axes_.set();
      return reduced;
    }
    for (const int64_t named : *options.axes) {
      ABSL_ASSIGN_OR_RETURN(const int axis, ResolveAxis(named, Count(shape)));
      if (reduced.axes_[axis]) {
        return BadInput("axes ", ToString(*options.axes), " name axis ", axis, " twice");
      }
      reduced.axes_.set(axis);
    }
    return reduced;
  }

  AxisSet axes() const { return axes_; }

  // How many elements go into each result.
  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < Count(shape_); ++axis) product *= axes_[axis] ? shape_[axis] : 1;
    return product;
  }

  // `items`, one for each axis of x, as the result has them: without the reduced ones, or with
  // `kept` in their place.
  template <class T>
  std::vector<T> Drop(const std::vector<T>& items, T kept) const {
    std::vector<T> result;
    for (int axis = 0; axis < Count(items); ++axis) {
      if (keepdims_ || !axes_[axis]) result.push_back(axes_[axis] ? kept : items[axis]);
    }
    return result;
  }

  Shape WithOnes(Shape shape) const {
    for (int axis = 0; axis < Count(shape); ++axis) shape[axis] = axes_[axis] ? 1 : shape[axis];
    return shape;
  }

  Labels x_labels() const { return Consecutive(Count(shape_)); }
  Labels result_labels() const { return Drop(x_labels(), kWhole); }

 private:
  Reduced(Shape shape, bool keepdims) : shape_(std::move(shape)), keepdims_(keepdims) {}

  Shape shape_;
  bool keepdims_;
  AxisSet axes_;
};

class Reduction : public Operator {
 public:
  Attributes attributes() override {
    return {{"axes", &options.axes}, {"keepdims", &options.keepdims}, {"dtype", &options.dtype}};
  }

  ReduceOptions options;

 protected:
  Reduced For(const Shape& shape) const { return *Reduced::Of(options, shape); }

  absl::StatusOr<Types> ResultOf(const TensorType& x, DType dtype) const {
    ABSL_ASSIGN_OR_RETURN(const Reduced reduced, Reduced::Of(options, x.shape));
    return Types{{options.dtype.value_or(dtype), reduced.Drop<int64_t>(x.shape, 1)}};
  }
};

class Sum final : public Cloneable<Sum, Reduction> {
 public:
  explicit Sum(bool average = false) : average_(average) {}

  OperatorInfo info() const override {
    if (average_) return {"mean", "x", "The mean over some axes, or all."};
    return {"sum", "x", "The sum over some axes, or all."};
  }

  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    if (average_) ABSL_RETURN_IF_ERROR(RequireFloat(in.NameOf(0), in[0]));
    if (options.dtype == DType::kBool ||
        (average_ && !IsFloat(options.dtype.value_or(in[0].dtype)))) {
      return BadInput("its dtype cannot be ", options.dtype.value_or(in[0].dtype));
    }
    return ResultOf(in[0], IsFloat(in[0].dtype) ? in[0].dtype : DType::kI64);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Reduced reduced = For(node.in[0].shape);
    const DType from = node.in[0].dtype;
    const DType to = node.out[0].dtype;
    // Partial integers add up only modulo their own width.
    const bool linear = from == to || (IsFloat(from) && IsFloat(to));
    return node.Follow({{reduced.x_labels()}, {reduced.result_labels()}, linear});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const TensorType x = TypeOf(node.inputs[0]);
    Var each = node.grads[0];
    if (average_) {
      each = cast(each, DType::kF32);
      each = each / ScalarLike(each, static_cast<double>(For(x.shape).count()));
    }
    return Gradients{Broadcast(cast(each, x.dtype), node.inputs[0], options)};
  }

  void LowerPiece(Piece& piece) const override {
    const Reduced reduced = For(piece.whole_input(0));
    const ReduceKernel kernel{Fold::kSum, average_ ? static_cast<double>(reduced.count()) : 1};
    EmitReduction(piece.plan(), kernel, piece.input(0), reduced.axes(), piece.NewOutput());
  }

 private:
  bool average_;
};

class Max final : public Cloneable<Max, Reduction> {
 public:
  explicit Max(bool allow_empty = false) : allow_empty_(allow_empty) {}

  OperatorInfo info() const override { return {"max", "x", "The largest over some axes, or all."}; }
  Attributes attributes() override {
    Attributes all = Reduction::attributes();
    all.push_back({"allow_empty", &allow_empty_});
    return all;
  }

  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    ABSL_ASSIGN_OR_RETURN(Types types, ResultOf(in[0], in[0].dtype));
    if (allow_empty_ || For(in[0].shape).count() > 0) return types;
    return BadInput("there is no largest of no elements, and ", in.NameOf(0), " has shape ",
                    ToString(in[0].shape));
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Reduced reduced = For(node.in[0].shape);
    ABSL_ASSIGN_OR_RETURN(ShardingChoice placed,
                          node.Follow({{reduced.x_labels()}, {reduced.result_labels()}}));
    placed.outputs[0].partial = 0;
    return placed;
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var x = node.inputs[0];
    const ReduceOptions same{options.axes, options.keepdims};
    const Var largest = Apply(With(same, Max(allow_empty_)), {x});
    const Var winners = cast(equal(x, Broadcast(largest, x, same)), DType::kF32);
    const Var share = cast(node.grads[0], DType::kF32) / sum(winners, same);
    return Gradients{cast(winners * Broadcast(share, x, same), TypeOf(x).dtype)};
  }

  // Each position finds its own largest. Where a reduced axis is split, the positions swap those
  // as a small tensor with one index for each piece, and each reduces that.
  void Lower(Lowering& node) const override {
    const Pieces& x = *node.inputs[0];
    const Reduced reduced = For(x.distribution.shape());
    Pieces own{x.dtype, x.distribution, x.at};
    Distribution swapped = x.distribution;
    for (int axis = 0; axis < Count(swapped.splits); ++axis) {
      if (!reduced.axes()[axis]) continue;
      const Split& split = x.distribution.splits[axis];
      own.distribution.splits[axis] = Split::Even(node.mesh, split.over, split.pieces());
      swapped.splits[axis] = Split::Whole(split.pieces());
    }
    for (const Piece& piece : node.pieces()) {
      Operand& largest = own.at[piece.position()];
      largest = piece.Temporary(x.dtype, reduced.WithOnes(piece.input(0).shape()));
      if (piece.input(0).layout.size() == 0) {
        node.plan.Fill(largest,
                       x.dtype == DType::kBool ? 0 : -std::numeric_limits<double>::infinity());
      } else {
        EmitReduction(node.plan, {Fold::kMax}, piece.input(0), reduced.axes(), largest);
      }
    }
    const Pieces all = Redistribute(node.plan, node.mesh, own, swapped);
    for (Piece& piece : node.pieces()) {
      Operand largest = all.at[piece.position()];
      if (own.distribution != swapped) {
        largest = piece.Temporary(x.dtype, piece.output_box(0).shape);
        EmitReduction(node.plan, {Fold::kMax}, all.at[piece.position()], reduced.axes(), largest);
      }
      piece.ConvertToOutput(node.plan.Reshape(largest, piece.output_box(0).shape));
    }
  }

 private:
  bool allow_empty_;
};

class SpreadOp final : public Cloneable<SpreadOp, Reduction> {
 public:
  OperatorInfo info() const override { return {"spread", "reduced, like"}; }
  Use UseOf(int input) const override { return input == 1 ? Use::kLike : Use::kValue; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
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

Var MaxOrLowest(Var x, ReduceOptions options) {
  return Apply(With(std::move(options), Max(/*allow_empty=*/true)), {x});
}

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

void RegisterReductions(Registry& registry) {
  registry.Add(Sum());
  registry.Add(Sum(/*average=*/true));
  registry.Add(Max());
}

}  // namespace internal

using internal::With;

Var sum(Arg x, ReduceOptions options) {
  return Apply(With<internal::Sum>(std::move(options)), {x});
}

Var mean(Arg x, ReduceOptions options) {
  return Apply(With(std::move(options), internal::Sum(/*average=*/true)), {x});
}

Var max(Arg x, ReduceOptions options) {
  return Apply(With<internal::Max>(std::move(options)), {x});
}

}  // namespace plait
