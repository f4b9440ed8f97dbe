// What the rules of all reductions share.
#pragma once

#include <utility>
#include <vector>

#include "plait/graph/ir/operator.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/reduce/reduce.h"

namespace plait::internal {

// The options of a reduction, resolved for the shape of its input x.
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

  // Returns the number of elements that go into each result.
  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < Count(shape_); ++axis) product *= axes_[axis] ? shape_[axis] : 1;
    return product;
  }

  // Maps `items`, which has one entry for each axis of x, to the axes of the result. A reduced axis
  // is dropped, or with `keepdims` gets the entry `kept`.
  template <class T>
  std::vector<T> Drop(const std::vector<T>& items, const T& kept) const {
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

  absl::StatusOr<Types> ResultOf(const SymbolicType& x, DType dtype) const {
    ABSL_ASSIGN_OR_RETURN(const Reduced reduced, Reduced::Of(options, Shape(x.rank())));
    return Types{{options.dtype.value_or(dtype), reduced.Drop<DimExpr>(x.shape, 1)}};
  }

  AxisRule RuleFor(const ShardingContext& node) const {
    const Reduced reduced = For(node.in[0].shape);
    return {{reduced.x_labels()}, {reduced.result_labels()}};
  }

  // These two are the rules of a sum, which may be divided.
  absl::StatusOr<ShardingChoice> PlaceSum(const ShardingContext& node, bool linear) const {
    AxisRule rule = RuleFor(node);
    rule.linear = linear;
    rule.running = true;
    return node.Follow(rule);
  }

  void LowerSum(Piece& piece, double divisor) const {
    const Shape whole = piece.whole_input(0);
    const Operand result = piece.NewOutput();
    Relay relay = IsFloat(result.dtype()) ? piece.relay() : Relay();
    AxisSet axes = For(whole).axes();
    for (int axis = 0; relay.shared() && (!axes[axis] || whole[axis] == 1); ++axis) {
      axes.reset(axis);
    }
    EmitSum(piece.plan(), piece.input(0), axes, result, relay, divisor);
  }
};

}  // namespace plait::internal
