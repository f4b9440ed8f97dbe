#include "plait/ops/cast/cast.h"

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"

namespace plait {
namespace internal {
namespace {

class CastOp final : public Cloneable<CastOp> {
 public:
  explicit CastOp(DType dtype = DType::kF32) : dtype_(dtype) {}

  OperatorInfo info() const override {
    return {"cast", "x",
            "Rounds to a float; truncates and saturates to an integer; nonzero to bool.",
            Kind::kCast};
  }
  Attributes attributes() override { return {{"dtype", &dtype_, Attribute::kRequired}}; }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{{dtype_, in[0].shape}};
  }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    // The pieces of a partial half var are f32 already.
    const DType from = node.in[0].dtype;
    return node.Elementwise(/*linear=*/from == dtype_ || (IsHalf(from) && dtype_ == DType::kF32));
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{cast(node.grads[0], node.inputs[0].dtype())};
  }
  void LowerPiece(Piece& piece) const override { piece.ConvertToOutput(piece.input(0)); }

 private:
  DType dtype_;
};

}  // namespace

void RegisterCast(Builtins& builtins) { builtins.operators.Add(CastOp()); }

}  // namespace internal

Var cast(Arg x, DType dtype) { return internal::Apply(internal::CastOp(dtype), {x}); }

}  // namespace plait
