#include <algorithm>
#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/ops/shape/operators.h"
#include "plait/ops/shape/shape.h"

namespace plait {
namespace internal {
namespace {

bool MayBeNegative(const DimExpr& size) { return !size.number() && !size.NeverNegative(); }

class Reshape final : public Cloneable<Reshape> {
 public:
  explicit Reshape(std::vector<Dim> shape = {}) : shape_(std::move(shape)) {}

  OperatorInfo info() const override {
    return {"reshape", "x", "The same elements in another shape: numbers, dim names, and one -1.",
            Kind::kReshape};
  }
  Attributes attributes() override { return {{"shape", &shape_, Attribute::kRequired}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    DimExprs shape = ExprsOf(shape_);
    const auto free = std::ranges::find(shape, DimExpr(-1));
    if (std::count(free, shape.end(), DimExpr(-1)) > 1) {
      return BadInput("shape ", Format(shape_), " has more than one -1");
    }
    if (free != shape.end()) *free = 1;
    const DimExpr count = ElementCount(in[0].shape);
    if (free != shape.end()) {
      ABSL_RETURN_IF_ERROR(in.CheckShape(shape));
      if (!in.MayBeAtMost(1, ElementCount(shape))) {
        return BadInput("in shape ", Format(shape_), " the -1 could be any size");
      }
      *free = count / ElementCount(shape);
    } else if (const auto formula = std::ranges::find_if(shape, MayBeNegative);
               formula != shape.end()) {
      // A formula may come to -1, so its size is whatever the other axes leave, if that is known.
      const bool may_be_right = in.MayEqual(ElementCount(shape), count);
      const DimExpr written = std::exchange(*formula, 1);
      *formula = count / ElementCount(shape);
      if (may_be_right && ElementCount(shape) != count) *formula = written;
    }
    ABSL_RETURN_IF_ERROR(in.CheckShape(shape));
    if (in.MayEqual(ElementCount(shape), count)) return Types{{in[0].dtype, shape}};
    return BadInput("shape ", Format(shape_), " cannot hold the ", count, " elements of ",
                    ToString(in[0].shape));
  }

  // Both shapes divide into runs of axes with equal products. Only a split of the first axis of a
  // run keeps the elements of each piece together, so those first axes share a label.
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const VarNode& x = node.in[0];
    const Shape& to = node.out[0].shape;
    AxisRule rule{{Labels(x.shape.size(), kWhole)}, {Labels(to.size(), kWhole)}, /*linear=*/true};
    int label = 0;
    for (int i = 0, j = 0; i < x.rank() && j < Count(to);) {
      if (x.shape[i] == 1 && x.distribution.splits[i].over == 0) {
        ++i;
      } else if (to[j] == 1 && x.shape[i] != 1) {
        ++j;
      } else if (ElementCount(to) == 0 && x.shape[i] != to[j]) {
        break;
      } else {
        rule.inputs[0][i] = rule.outputs[0][j] = label++;
        int64_t run_in = x.shape[i++];
        int64_t run_out = to[j++];
        while (run_in != run_out) {
          if (run_in < run_out) {
            run_in *= x.shape[i++];
          } else {
            run_out *= to[j++];
          }
        }
      }
    }
    return node.Follow(rule);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{reshape(node.grads[0], node.inputs[0].shape())};
  }

  void LowerPiece(Piece& piece) const override {
    piece.SetOutput(piece.plan().Reshape(piece.input(0), piece.output_box(0).shape));
  }

 private:
  std::vector<Dim> shape_;
};

}  // namespace

void RegisterReshape(Builtins& builtins) { builtins.operators.Add(Reshape()); }

}  // namespace internal

Var reshape(Arg x, std::vector<Dim> shape) {
  return internal::Apply(internal::Reshape(std::move(shape)), {x});
}

}  // namespace plait
