#include "plait/ops/statistics/statistics.h"

#include <limits>
#include <utility>

#include "plait/graph/ir/match.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/reduce/reduction.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

class Mean final : public Cloneable<Mean, Reduction> {
 public:
  OperatorInfo info() const override { return {"mean", "x", "The mean over some axes, or all."}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_RETURN_IF_ERROR(RequireFloat(in.NameOf(0), in[0]));
    const DType dtype = options.dtype.value_or(in[0].dtype);
    if (!IsFloat(dtype)) return BadInput("its dtype cannot be ", dtype);
    return ResultOf(in[0], dtype);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return PlaceSum(node, /*linear=*/true);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const TensorType x = TypeOf(node.inputs[0]);
    const Var dy = cast(node.grads[0], DType::kF32);
    const Var each = dy / ScalarLike(dy, static_cast<double>(For(x.shape).count()));
    return Gradients{Broadcast(cast(each, x.dtype), node.inputs[0], options)};
  }

  void LowerPiece(Piece& piece) const override {
    LowerSum(piece, static_cast<double>(For(piece.whole_input(0)).count()));
  }
};

class Extreme final : public Cloneable<Extreme, Reduction> {
 public:
  explicit Extreme(Fold fold, bool allow_empty = false) : fold_(fold), allow_empty_(allow_empty) {}

  OperatorInfo info() const override {
    if (fold_ == Fold::kMin) {
      return {"min", "x", "The smallest over some axes, or all.", Kind::kPick};
    }
    return {"max", "x", "The largest over some axes, or all.", Kind::kPick};
  }
  Attributes attributes() override {
    Attributes all = Reduction::attributes();
    all.push_back({"allow_empty", &allow_empty_});
    return all;
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(Types types, ResultOf(in[0], in[0].dtype));
    const AxisSet reduced = For(Shape(in[0].rank())).axes();
    bool may_have_elements = true;
    for (int axis = 0; axis < in[0].rank() && !allow_empty_; ++axis) {
      may_have_elements &= !reduced[axis] || in.MayBeAtMost(1, in[0].shape[axis]);
    }
    if (may_have_elements) return types;
    return BadInput("there is no ", fold_ == Fold::kMax ? "largest" : "smallest",
                    " of no elements, and ", in.NameOf(0), " has shape ", ToString(in[0].shape));
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    ABSL_ASSIGN_OR_RETURN(ShardingChoice placed, node.Follow(RuleFor(node)));
    placed.outputs[0].partial = 0;
    return placed;
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var x = node.inputs[0];
    const ReduceOptions same{options.axes, options.keepdims};
    const Var extreme = Apply(With(same, *this), {x});
    const Var chosen = cast(equal(x, Broadcast(extreme, x, same)), DType::kF32);
    const Var share = cast(node.grads[0], DType::kF32) / sum(chosen, same);
    return Gradients{cast(chosen * Broadcast(share, x, same), x.dtype())};
  }

  // Each position finds the extreme of its own piece. Where a reduced axis is split, the positions
  // then all-gather those, and each reduces them again.
  void Lower(Lowering& node) const override {
    const Pieces& x = *node.inputs[0];
    const Reduced reduced = For(x.distribution.shape());
    Pieces own{x.dtype, x.distribution, x.at};
    Distribution gathered = x.distribution;
    for (int axis = 0; axis < Count(gathered.splits); ++axis) {
      if (!reduced.axes()[axis]) continue;
      const Split& split = x.distribution.splits[axis];
      own.distribution.splits[axis] = Split::Even(node.mesh, split.over, split.pieces());
      gathered.splits[axis] = Split::Whole(split.pieces());
    }
    for (const Piece& piece : node.pieces()) {
      Operand& extreme = own.at[piece.position()];
      extreme = piece.Temporary(x.dtype, reduced.WithOnes(piece.input(0).shape()));
      if (piece.input(0).layout.size() == 0) {
        node.plan.Fill(extreme, Identity(x.dtype));
      } else {
        EmitReduction(node.plan, {fold_}, piece.input(0), reduced.axes(), extreme);
      }
    }
    const Pieces all = Redistribute(node.plan, node.mesh, own, gathered);
    for (Piece& piece : node.pieces()) {
      Operand extreme = all.at[piece.position()];
      if (own.distribution != gathered) {
        extreme = piece.Temporary(x.dtype, piece.output_box(0).shape);
        EmitReduction(node.plan, {fold_}, all.at[piece.position()], reduced.axes(), extreme);
      }
      piece.ConvertToOutput(node.plan.Reshape(extreme, piece.output_box(0).shape));
    }
  }

 private:
  double Identity(DType dtype) const {
    constexpr double kInfinite = std::numeric_limits<double>::infinity();
    return fold_ == Fold::kMin ? kInfinite : dtype == DType::kBool ? 0 : -kInfinite;
  }

  Fold fold_;
  bool allow_empty_;
};

}  // namespace

Var MaxOrLowest(Var x, ReduceOptions options) {
  return Apply(With(std::move(options), Extreme(Fold::kMax, /*allow_empty=*/true)), {x});
}

Var MinOrHighest(Var x, ReduceOptions options) {
  return Apply(With(std::move(options), Extreme(Fold::kMin, /*allow_empty=*/true)), {x});
}

bool IsRowMean(const Match& y) {
  const auto* op = y.op<Mean>();
  if (op == nullptr || y.rank() == 0 || y.rank() != y[0].rank() || y.dtype() != y[0].dtype()) {
    return false;
  }
  const Axes& axes = op->options.axes;
  return axes && axes->size() == 1 && (axes->front() == -1 || axes->front() == y.rank() - 1);
}

void RegisterStatistics(Builtins& builtins) {
  builtins.operators.Add(Mean());
  builtins.operators.Add(Extreme(Fold::kMax));
  builtins.operators.Add(Extreme(Fold::kMin));
}

}  // namespace internal

Var mean(Arg x, ReduceOptions options) {
  return Apply(internal::With<internal::Mean>(std::move(options)), {x});
}

Var max(Arg x, ReduceOptions options) {
  return Apply(With(std::move(options), internal::Extreme(internal::Fold::kMax)), {x});
}

Var min(Arg x, ReduceOptions options) {
  return Apply(With(std::move(options), internal::Extreme(internal::Fold::kMin)), {x});
}

}  // namespace plait
