#include <array>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/gather/kernels.h"
#include "plait/ops/gather/lookup.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

std::vector<Dim> DimsOfNumbers(const Shape& shape) { return {shape.begin(), shape.end()}; }

Var FilledLike(Var x, double value) {
  return expand(ScalarLike(x, value), DimsOfNumbers(TypeOf(x).shape));
}

class Scatter final : public Cloneable<Scatter> {
 public:
  OperatorInfo info() const override {
    return {"scatter", "table, ids, rows",
            "The table, with the rows put or combined in turn where gather would read them."};
  }
  Attributes attributes() override {
    static constexpr auto kNames =
        std::to_array<std::string_view>({"none", "add", "mul", "max", "min"});
    return {{"axis", &options.axis}, {"reduction", Choice(&options.reduction, kNames)}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const int axis, ResolveAxis(options.axis, in[0].rank()));
    ABSL_RETURN_IF_ERROR(RequireIntegers("ids", in[1]));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, 0, 2));
    const DimExprs selected = Splice(in[0].shape, axis, in[1].shape);
    if (!in.MayEqual(in[2].shape, selected)) {
      return BadInput(in.NameOf(2), " has shape ", ToString(in[2].shape), ", but the ids select ",
                      ToString(selected));
    }
    if (!in.MayBeAtMost(Smaller(ElementCount(selected), 1), in[0].shape[axis])) {
      return BadInput("every id is out of range for an axis of 0");
    }
    return Types{in[0]};
  }

  // A piece of the table sees all the ids, and takes the rows that fall in it.
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Labels table = Consecutive(node.in[0].rank());
    const Labels ids(node.in[1].rank(), kWhole);
    const int axis = *ResolveAxis(options.axis, Count(table));
    return node.Follow(
        {.inputs = {table, ids, Splice(table, axis, ids)}, .outputs = {table}, .coupled = {axis}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var ids = node.inputs[1];
    const Var dy = node.grads[0];
    if (options.reduction == ScatterReduction::kAdd) return Gradients{dy, {}, At(dy, ids)};
    if (options.reduction == ScatterReduction::kNone) {
      const Var zeros = FilledLike(node.inputs[2], 0);
      return Gradients{scatter(dy, ids, zeros, options),
                       {},
                       where(IsLastWrite(node.inputs[0], ids), At(dy, ids), zeros)};
    }
    const auto wide = [](Var x) { return cast(x, DType::kF32); };
    const Var table = wide(node.inputs[0]);
    const Var rows = wide(node.inputs[2]);
    const auto [of_table, of_rows] = options.reduction == ScatterReduction::kMul
                                         ? OfProduct(table, ids, rows, wide(dy))
                                         : OfExtreme(table, ids, rows, wide(dy));
    return Gradients{cast(of_table, dy.dtype()), {}, cast(of_rows, dy.dtype())};
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const DType dtype = piece.input(0).dtype();
    const Box box = piece.output_box(0);
    const int axis = *ResolveAxis(options.axis, Count(box.shape));
    const Operand result = piece.Temporary(IsFloat(dtype) ? DType::kF32 : DType::kI64, box.shape);
    const auto flat = [&](const Operand& x) {
      return AsRows(plan, plan.As(result.dtype(), x), box, axis);
    };
    if (result.layout.size() > 0) {
      const TablePiece own{box.begin[axis], piece.whole_output(0)[axis]};
      plan.Launch(ScatterKernel{own, static_cast<ScatterKernel::Combine>(options.reduction), dtype},
                  {flat(piece.input(0)), AsIdList(plan, piece.input(1)), flat(piece.input(2))},
                  {flat(result)});
    }
    piece.ConvertToOutput(result);
  }

  ScatterOptions options;

 private:
  Var At(Var table, Var ids) const { return gather(table, ids, {options.axis}); }
  Var Added(Var table, Var ids, Var rows) const {
    return scatter(table, ids, rows, {options.axis, ScatterReduction::kAdd});
  }

  // Returns, in a shape that broadcasts to the rows, whether no later id names the same place.
  Var IsLastWrite(Var table, Var ids) const {
    const Shape shape = TypeOf(table).shape;
    const int axis = *ResolveAxis(options.axis, Count(shape));
    Shape of_ids = TypeOf(ids).shape;
    const Var turns = reshape(ArangeBeside(ids, ElementCount(of_ids)), DimsOfNumbers(of_ids));
    const Var last = scatter(ArangeBeside(ids, shape[axis]), ids, turns);
    of_ids.insert(of_ids.end(), shape.size() - axis - 1, 1);
    return reshape(equal(gather(last, ids), turns), DimsOfNumbers(of_ids));
  }

  // A factor's gradient is the product of the others, which is 0 if any of those is.
  std::pair<Var, Var> OfProduct(Var table, Var ids, Var rows, Var dy) const {
    const Var is_zero = cast(equal(rows, 0), DType::kF32);
    const Var factors = rows + is_zero;
    const Var zeros = At(Added(FilledLike(table, 0), ids, is_zero), ids);
    const Var others = At(scatter(table, ids, factors, options), ids) / factors;
    return {scatter(dy, ids, rows, options), where(equal(zeros, is_zero), At(dy, ids) * others, 0)};
  }

  // Equal extremes share the gradient evenly.
  std::pair<Var, Var> OfExtreme(Var table, Var ids, Var rows, Var dy) const {
    const Var y = scatter(table, ids, rows, options);
    const Var kept = cast(equal(table, y), DType::kF32);
    const Var taken = cast(equal(rows, At(y, ids)), DType::kF32);
    const Var share = dy / maximum(Added(kept, ids, taken), 1);
    return {kept * share, taken * At(share, ids)};
  }
};

}  // namespace

void RegisterScatter(Builtins& builtins) { builtins.operators.Add(Scatter()); }

}  // namespace internal

Var scatter(Arg table, Arg ids, Arg rows, ScatterOptions options) {
  return Apply(internal::With<internal::Scatter>(options), {table, ids, rows});
}

}  // namespace plait
