#include <algorithm>
#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/ops/shape/operators.h"
#include "plait/ops/shape/shape.h"

namespace plait {
namespace internal {
namespace {

// The part of a tensor that a slice keeps.
struct Window {
  // Returns where it begins and ends on an axis of this length.
  static std::pair<DimExpr, DimExpr> Bounds(const SliceOptions& options, const DimExpr& length) {
    const DimExpr first = SliceBound(DimExpr::Of(options.start), length);
    const DimExpr last = options.stop ? SliceBound(DimExpr::Of(*options.stop), length) : length;
    return {first, Larger(last, first)};
  }

  Window(const SliceOptions& options, const Shape& shape)
      : axis(*ResolveAxis(options.axis, Count(shape))) {
    const auto [first, last] = Bounds(options, shape[axis]);
    begin = first.number().value_or(0);
    end = last.number().value_or(0);
  }

  // Each position keeps what it has of the window, so nothing moves.
  Distribution Of(Distribution whole) const {
    for (int64_t& bound : whole.splits[axis].bounds) bound = std::clamp(bound, begin, end) - begin;
    return whole;
  }

  // Returns the offset of the window within a piece of the whole tensor.
  int64_t StartIn(const Box& piece) const {
    return std::clamp<int64_t>(begin - piece.begin[axis], 0, piece.shape[axis]);
  }

  int axis;
  int64_t begin;
  int64_t end;
};

class Windowed : public Operator {
 public:
  Attributes attributes() override {
    return {{"axis", &options.axis, Attribute::kRequired},
            {"start", &options.start},
            {"stop", &options.stop}};
  }

  SliceOptions options;
};

// The result has the type of `x`. It holds `dy` inside the window, and zeros elsewhere.
class SliceGrad final : public Cloneable<SliceGrad, Windowed> {
 public:
  OperatorInfo info() const override {
    return {.name = "slice_grad", .inputs = "dy, x", .unread_inputs = {1, 2}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[1]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    Distribution dx = node.in[1].distribution;
    dx.partial = dx.device ? 0 : node.in[0].distribution.partial & ~dx.sharded();
    return ShardingChoice{{Window(options, node.in[1].shape).Of(dx), dx}, {dx}};
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{slice(node.grads[0], options)};
  }

  void LowerPiece(Piece& piece) const override {
    const Window window(options, piece.whole_output(0));
    const Operand dx = piece.NewOutput();
    const int64_t begin = window.StartIn(piece.output_box(0));
    const int64_t end = begin + piece.input(0).shape()[window.axis];
    piece.plan().Fill(dx.Slice(window.axis, 0, begin), 0);
    piece.plan().Copy(piece.input(0), dx.Slice(window.axis, begin, end - begin));
    piece.plan().Fill(dx.Slice(window.axis, end, dx.shape()[window.axis] - end), 0);
  }
};

class Slice final : public Cloneable<Slice, Windowed> {
 public:
  OperatorInfo info() const override {
    return {"slice", "x", "Python's x[start:stop] along an axis.", Kind::kSlice};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const int axis, ResolveAxis(options.axis, in[0].rank()));
    const auto [begin, end] = Window::Bounds(options, in[0].shape[axis]);
    Types types{in[0]};
    types[0].shape[axis] = end - begin;
    return types;
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.AsPlaced({Window(options, node.in[0].shape).Of(node.in[0].distribution)});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Apply(With<SliceGrad>(options), {node.grads[0], node.inputs[0]})};
  }

  void LowerPiece(Piece& piece) const override {
    const Window window(options, piece.whole_input(0));
    piece.SetOutput(piece.input(0).Slice(window.axis, window.StartIn(piece.input_box(0)),
                                         piece.output_box(0).shape[window.axis]));
  }
};

}  // namespace

void RegisterSlice(Builtins& builtins) { builtins.operators.Add(Slice()); }

}  // namespace internal

Var slice(Arg x, SliceOptions options) {
  return internal::Apply(internal::With<internal::Slice>(std::move(options)), {x});
}

}  // namespace plait
