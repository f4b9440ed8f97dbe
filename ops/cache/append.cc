#include <algorithm>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/cache/cache.h"
#include "plait/ops/cache/kernels.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

class AppendOp final : public Cloneable<AppendOp> {
 public:
  OperatorInfo info() const override {
    return {"append", "cache, rows, length",
            "The cache with the rows written from index length on. A state is written in place.",
            Kind::kAppend};
  }
  Attributes attributes() override { return {{"axis", &options.axis}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const int axis, ResolveAxis(options.axis, in[kCache].rank()));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, kCache, kRows));
    ABSL_RETURN_IF_ERROR(RequireIntegers("length", in[kLength]));
    if (in[kLength].rank() > 0) {
      return BadInput("length has shape ", ToString(in[kLength].shape), " but must be a scalar");
    }
    const DimExprs& cache = in[kCache].shape;
    DimExprs others = in[kRows].shape;
    if (others.size() == cache.size()) others[axis] = cache[axis];
    if (!in.MayEqual(others, cache) || !in.MayBeAtMost(in[kRows].shape[axis], cache[axis])) {
      return BadInput("rows of shape ", ToString(in[kRows].shape), " do not fit a cache of shape ",
                      ToString(cache), " along axis ", options.axis);
    }
    return Types{in[kCache]};
  }

  // The cache never moves. Which of its pieces the rows fall in is known only during a run.
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const int axis = AxisOf(node.in[kCache].shape);
    Labels labels = Consecutive(node.out[0].rank());
    labels[axis] = kWhole;
    if (node.followed != nullptr) *node.followed = {{labels, labels, {}}, {labels}};
    Distribution cache = node.in[kCache].distribution;
    cache.partial = 0;
    Distribution rows = cache;
    rows.splits[axis] = Split::Whole(node.in[kRows].shape[axis]);
    return ShardingChoice{{cache, rows, {.device = cache.device}}, {cache}};
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var dy = node.grads[0];
    const Var rows = node.inputs[kRows];
    const Var length = cast(node.inputs[kLength], DType::kI64);
    const Shape shape = TypeOf(rows).shape;
    return Gradients{append(dy, expand(ScalarLike(dy, 0), rows.shape()), length, options),
                     gather(dy, ArangeBeside(dy, shape[AxisOf(shape)]) + length, {options.axis})};
  }

  void Lower(Lowering& node) const override {
    for (Piece& piece : node.pieces()) {
      const Operand cache = node.in_place ? piece.input(kCache) : piece.NewOutput();
      if (!node.in_place) node.plan.Copy(piece.input(kCache), cache);
      const int axis = AxisOf(cache.shape());
      std::vector<int> order = Consecutive(cache.layout.rank());
      std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
      const auto by_rows = [&](const Operand& x) { return x.With(x.layout.Permute(order)); };
      node.plan.Launch(
          AppendKernel{piece.input_box(kCache).begin[axis], piece.whole_input(kCache)[axis]},
          {by_rows(cache), by_rows(piece.input(kRows)),
           node.plan.As(DType::kI64, piece.input(kLength))},
          {by_rows(cache)});
      piece.SetOutput(cache);
    }
  }

  AppendOptions options;

 private:
  enum Input : uint8_t { kCache, kRows, kLength };

  int AxisOf(const Shape& shape) const { return *ResolveAxis(options.axis, Count(shape)); }
};

}  // namespace

void RegisterCache(Builtins& builtins) { builtins.operators.Add(AppendOp()); }

}  // namespace internal

Var append(Arg cache, Arg rows, Arg length, AppendOptions options) {
  return Apply(internal::With<internal::AppendOp>(options), {cache, rows, length});
}

}  // namespace plait
