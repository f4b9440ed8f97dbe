#include "plait/ops/cumsum/cumsum.h"

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/cumsum/kernels.h"

namespace plait {
namespace internal {
namespace {

// Each leaf starts from the sum of the leaves before it, which a shorter scan finds.
Operand EmitScan(const Piece& piece, const CumsumKernel& kernel, const Operand& x) {
  std::vector<Operand> inputs = {x};
  if (kernel.leaves() > 1) {
    const Operand totals = piece.Temporary(IsFloat(x.dtype()) ? DType::kF64 : DType::kI64,
                                           {kernel.outer, kernel.leaves(), kernel.inner});
    CumsumKernel adding = kernel;
    adding.totals = true;
    piece.plan().Launch(adding, {x}, {totals});
    inputs.push_back(
        EmitScan(piece, {kernel.outer, kernel.leaves(), kernel.inner, kernel.dtype}, totals));
  }
  Operand sums = piece.Temporary(x.dtype(), x.shape());
  piece.plan().Launch(kernel, inputs, {sums});
  return sums;
}

class Cumsum final : public Cloneable<Cumsum> {
 public:
  OperatorInfo info() const override { return {"cumsum", "x", "The running sums along an axis."}; }
  Attributes attributes() override {
    return {{"axis", &options.axis}, {"reverse", &options.reverse}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_RETURN_IF_ERROR(ResolveAxis(options.axis, in[0].rank()).status());
    if (in[0].dtype == DType::kBool) return BadInput(in.NameOf(0), " is bool; use cast");
    return Types{in[0]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    Labels axes = Consecutive(node.in[0].rank());
    axes[*ResolveAxis(options.axis, Count(axes))] = kWhole;
    return node.Follow({{axes}, {axes}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{cumsum(node.grads[0], {options.axis, !options.reverse})};
  }

  void LowerPiece(Piece& piece) const override {
    const Operand& x = piece.input(0);
    const std::span shape(x.shape());
    const int axis = *ResolveAxis(options.axis, Count(shape));
    const CumsumKernel kernel{ElementCount(shape.first(axis)), shape[axis],
                              ElementCount(shape.subspan(axis + 1)), x.dtype(), options.reverse};
    const Operand wide = piece.plan().As(IsFloat(x.dtype()) ? DType::kF32 : DType::kI64, x);
    piece.ConvertToOutput(EmitScan(piece, kernel, piece.plan().Dense(wide)));
  }

  CumsumOptions options;
};

}  // namespace

void RegisterCumsum(Builtins& builtins) { builtins.operators.Add(Cumsum()); }

}  // namespace internal

Var cumsum(Arg x, CumsumOptions options) {
  return Apply(internal::With<internal::Cumsum>(options), {x});
}

}  // namespace plait
