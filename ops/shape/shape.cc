#include "plait/ops/shape/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/graph/ir/match.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/operators.h"

namespace plait {
namespace internal {
namespace {

class Transpose final : public Cloneable<Transpose> {
 public:
  explicit Transpose(std::vector<int64_t> perm = {}) : perm_(std::move(perm)) {}

  const std::vector<int64_t>& perm() const { return perm_; }

  OperatorInfo info() const override {
    return {"transpose", "x", "Axis i of the result is axis perm[i] of x.", Kind::kTranspose};
  }
  Attributes attributes() override { return {{"perm", &perm_, Attribute::kRequired}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const int rank = in[0].rank();
    for (const int64_t axis : perm_) ABSL_RETURN_IF_ERROR(ResolveAxis(axis, rank).status());
    if (!std::ranges::is_permutation(axes(rank), Consecutive(rank))) {
      return BadInput("perm ", ToString(perm_), " must name each axis of ", ToString(in[0].shape),
                      " once");
    }
    DimExprs shape;
    for (const int axis : axes(rank)) shape.push_back(in[0].shape[axis]);
    return Types{{in[0].dtype, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Follow({{Consecutive(Count(perm_))}, {axes(Count(perm_))}, /*linear=*/true});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    std::vector<int64_t> inverse(perm_.size());
    for (int64_t i = 0; const int axis : axes(Count(perm_))) inverse[axis] = i++;
    return Gradients{transpose(node.grads[0], inverse)};
  }

  void LowerPiece(Piece& piece) const override {
    const Operand& x = piece.input(0);
    piece.SetOutput(x.With(x.layout.Permute(axes(Count(perm_)))));
  }

 private:
  std::vector<int> axes(int rank) const {
    std::vector<int> resolved;
    resolved.reserve(perm_.size());
    for (const int64_t axis : perm_) resolved.push_back(*ResolveAxis(axis, rank));
    return resolved;
  }

  std::vector<int64_t> perm_;
};

class Expand final : public Cloneable<Expand> {
 public:
  explicit Expand(std::vector<Dim> shape = {}) : shape_(std::move(shape)) {}

  OperatorInfo info() const override {
    return {"expand", "x", "x, broadcast together with a shape.", Kind::kBroadcast};
  }
  Attributes attributes() override { return {{"shape", &shape_, Attribute::kRequired}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    DimExprs shape = ExprsOf(shape_);
    ABSL_RETURN_IF_ERROR(in.CheckShape(shape));
    ABSL_ASSIGN_OR_RETURN(shape, in.Broadcast(in[0].shape, shape));
    return Types{{in[0].dtype, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Elementwise();
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Unbroadcast(node.grads[0], TypeOf(node.inputs[0]).shape)};
  }

  void LowerPiece(Piece& piece) const override {
    piece.SetOutput(piece.input(0).Broadcast(piece.output_box(0).shape));
  }

 private:
  std::vector<Dim> shape_;
};

class Concat final : public Cloneable<Concat> {
 public:
  explicit Concat(int64_t axis = 0) : axis_(axis) {}

  OperatorInfo info() const override {
    return {"concat", "x...", "The inputs, joined along an axis.", Kind::kConcat};
  }
  Attributes attributes() override { return {{"axis", &axis_, Attribute::kRequired}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const SymbolicType joined, Concatenation(in, axis_));
    return Types{joined};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    Labels labels = Consecutive(node.out[0].rank());
    labels[*ResolveAxis(axis_, Count(labels))] = kWhole;
    return node.Follow({std::vector(node.in.size(), labels), {labels}, /*linear=*/true});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    Gradients parts;
    int64_t end = 0;
    for (const Var& input : node.inputs) {
      const Shape shape = TypeOf(input).shape;
      const int64_t begin = std::exchange(end, end + shape[*ResolveAxis(axis_, Count(shape))]);
      parts.push_back(slice(node.grads[0], {axis_, begin, end}));
    }
    return parts;
  }

  void LowerPiece(Piece& piece) const override {
    std::vector<Operand> parts(piece.input_count());
    for (int i = 0; Operand& part : parts) part = piece.input(i++);
    const MemoryOrder order(parts);
    const Operand joined = piece.NewOutput(0, order);
    const int axis = *ResolveAxis(axis_, joined.layout.rank());
    int64_t begin = 0;
    for (const Operand& part : parts) {
      const int64_t length = part.shape()[axis];
      piece.plan().Copy(order.Sorted(part), order.Sorted(joined.Slice(axis, begin, length)));
      begin += length;
    }
  }

 private:
  int64_t axis_;
};

class StopGrad final : public Cloneable<StopGrad> {
 public:
  OperatorInfo info() const override {
    return {.name = "stop_grad",
            .inputs = "x",
            .summary = "x, through which no gradient flows.",
            .stops_gradient = true};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.AsPlaced({node.in[0].distribution});
  }
  void LowerPiece(Piece& piece) const override { piece.SetOutput(piece.input(0)); }
};

// Exporters swap the last two axes by way of rank 3, which would lose a shard of the heads.
Var FuseTranspose(const Match& y) {
  if (!Is(y, Kind::kReshape) || y[0].op<Transpose>() == nullptr || !Is(y[0][0], Kind::kReshape) ||
      y[0].op<Transpose>()->perm() != std::vector<int64_t>{0, 2, 1}) {
    return {};
  }
  const Match x = y[0][0][0];
  if (x.rank() < 3 ||
      !std::equal(x.shape().end() - 2, x.shape().end(), y[0][0].shape().end() - 2) ||
      Layout::Dense(x.dtype(), x.shape()).Transposed().shape != y.shape()) {
    return {};
  }
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm.end()[-2], perm.back());
  return transpose(x.var(), perm);
}

}  // namespace

Var AsColumn(Var x) {
  std::vector<Dim> dims = x.shape();
  dims.emplace_back(1);
  return reshape(x, dims);
}

absl::StatusOr<SymbolicType> Concatenation(const ShapeContext& in, int64_t axis) {
  const SymbolicType& first = in[0];
  SymbolicType joined = first;
  ABSL_ASSIGN_OR_RETURN(const int along, ResolveAxis(axis, first.rank()));
  for (int i = 1; i < in.size(); ++i) {
    ABSL_RETURN_IF_ERROR(RequireSameType(in, 0, i));
    DimExprs others = in[i].shape;
    if (in[i].rank() == first.rank()) others[along] = first.shape[along];
    if (!in.MayEqual(others, first.shape)) {
      return BadInput(in.NameOf(0), " has shape ", ToString(first.shape), " and ", in.NameOf(i),
                      " has ", ToString(in[i].shape), ", but they may differ only along axis ",
                      axis);
    }
    joined.shape[along] = joined.shape[along] + in[i].shape[along];
    ABSL_RETURN_IF_ERROR(in.CheckShape(joined.shape));
  }
  return joined;
}

void RegisterShape(Builtins& builtins) {
  builtins.operators.Add(Transpose());
  builtins.operators.Add(Expand());
  builtins.operators.Add(Concat());
  builtins.operators.Add(StopGrad());
  builtins.patterns.push_back(FuseTranspose);
  RegisterReshape(builtins);
  RegisterSlice(builtins);
}

}  // namespace internal

Var transpose(Arg x, std::vector<int64_t> perm) {
  return internal::Apply(internal::Transpose(std::move(perm)), {x});
}

Var expand(Arg x, std::vector<Dim> shape) {
  return internal::Apply(internal::Expand(std::move(shape)), {x});
}

Var concat(const std::vector<Var>& parts, int64_t axis, SourceLocation where) {
  return internal::AddNode(std::make_shared<internal::Concat>(axis), parts, where)[0];
}

Var stop_grad(Arg x) { return internal::Apply(internal::StopGrad(), {x}); }

}  // namespace plait
