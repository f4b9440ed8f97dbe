#include "plait/ops/rotary/rotary.h"

#include <algorithm>
#include <functional>

#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/rotary/kernels.h"
#include "plait/ops/shape/shape.h"

namespace plait {
namespace internal {
namespace {

Var RotateHalf(Var x) {
  const int64_t half = TypeOf(x).shape.back() / 2;
  return concat({-slice(x, {-1, half}), slice(x, {-1, 0, half})}, -1);
}

class Rotary final : public Cloneable<Rotary> {
 public:
  OperatorInfo info() const override {
    return {"rotary", "x, cos, sin",
            "x * cos + concat(-b, a) * sin, where a and b are the halves of the last axis."};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const DimExprs& x = in[0].shape;
    ABSL_RETURN_IF_ERROR(RequireFloat("x", in[0]));
    if (x.empty() || !in.MayEqual(x.back() / 2 * 2, x.back())) {
      return BadInput("x has shape ", ToString(x), " but needs a last axis of even length");
    }
    for (const int table : {1, 2}) {
      ABSL_RETURN_IF_ERROR(RequireSameType(in, 0, table));
      const DimExprs& own = in[table].shape;
      const absl::StatusOr<DimExprs> both = in.Broadcast(x, own);
      if (both.ok() && in.MayEqual(*both, x) && !own.empty() && in.MayEqual(own.back(), x.back())) {
        continue;
      }
      return BadInput(table == 1 ? "cos" : "sin", " has shape ", ToString(own),
                      " but must broadcast to x's ", ToString(x), " and have its last axis");
    }
    return Types{in[0]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    AxisRule rule{.outputs = {Consecutive(node.out[0].rank())}};
    rule.outputs[0].back() = kWhole;
    for (int i = 0; i < node.in.size(); ++i) {
      rule.inputs.push_back(BroadcastLabels(node.in[i].shape, node.out[0].shape, rule.outputs[0]));
    }
    return node.Follow(rule);
  }

  // The transpose of RotateHalf is its negative.
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const std::vector<Var>& in = node.inputs;
    const Var dy = node.grads[0];
    return Gradients{dy * in[1] - RotateHalf(dy * in[2]),
                     Unbroadcast(dy * in[0], TypeOf(in[1]).shape),
                     Unbroadcast(dy * RotateHalf(in[0]), TypeOf(in[2]).shape)};
  }

  Var Decompose(const std::vector<Var>& in) const override {
    const auto wide = [&](int i) { return cast(in[i], DType::kF32); };
    return cast(wide(0) * wide(1) + RotateHalf(wide(0)) * wide(2), in[0].dtype());
  }

  // The result keeps the order of x's axes in memory. If heads are a view of [B, L, H, D], those of
  // attention's result then are too, and merging them needs no copy.
  void LowerPiece(Piece& piece) const override {
    const Layout& x = piece.input(0).layout;
    std::vector<int> order = Consecutive(x.rank());
    std::ranges::stable_sort(order.begin(), order.end() - 1, std::greater(),
                             [&](int axis) { return x.strides[axis]; });
    std::vector<Operand> inputs;
    for (int i = 0; i < piece.input_count(); ++i) {
      const Operand rows = piece.plan().Dense(piece.input(i).Broadcast(x.shape), x.rank() - 1);
      inputs.push_back(rows.With(rows.layout.Permute(order)));
    }
    const Operand y = piece.Temporary(x.dtype, inputs[0].shape());
    piece.plan().Launch(RotaryKernel{}, inputs, {y});
    std::vector<int> inverse(order.size());
    for (int i = 0; i < Count(order); ++i) inverse[order[i]] = i;
    piece.SetOutput(y.With(y.layout.Permute(inverse)));
  }
};

// Returns whether `part` is the half of x's last axis that begins at `begin`.
bool IsHalfOf(const Match& part, const Match& x, int64_t begin) {
  if (!Is(part, Kind::kSlice) || part[0] != x) return false;
  const int64_t width = x.shape().back();
  const DimExpr start = SliceBound(AttributeOf<Dim>(*part.op(), "start").size, width);
  return width > 0 && 2 * part.shape().back() == width && start == begin;
}

Var FuseRotary(const Match& y) {
  if (!IsFloat(y.dtype()) || y.rank() == 0) return {};
  const auto is_table = [&](const Match& table) {
    return table.rank() > 0 && table.shape().back() == y.shape().back();
  };
  return EitherOrder(y, Function::kAdd, [&](const Match& straight, const Match& crossed) {
    return EitherOrder(crossed, Function::kMul, [&](const Match& turned, const Match& sin) {
      return EitherOrder(straight, Function::kMul, [&](const Match& x, const Match& cos) {
        const bool matches = x.shape() == y.shape() && is_table(cos) && is_table(sin) &&
                             Is(turned, Kind::kConcat) && turned.node().inputs.size() == 2 &&
                             turned.shape() == y.shape() && Is(turned[0], Function::kNeg) &&
                             IsHalfOf(turned[0][0], x, y.shape().back() / 2) &&
                             IsHalfOf(turned[1], x, 0);
        return matches ? rotary(x.var(), cos.var(), sin.var()) : Var();
      });
    });
  });
}

}  // namespace

void RegisterRotary(Builtins& builtins) {
  builtins.operators.Add(Rotary());
  builtins.patterns.push_back(FuseRotary);
}

}  // namespace internal

Var rotary(Arg x, Arg cos, Arg sin) { return Apply(internal::Rotary(), {x, cos, sin}); }

}  // namespace plait
