#include "plait/ops/gather/gather.h"

#include <algorithm>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/gather/kernels.h"
#include "plait/ops/gather/lookup.h"

namespace plait {
namespace internal {
namespace {

class Lookup : public Operator {
 public:
  Attributes attributes() override { return {{"axis", &options.axis}}; }

  GatherOptions options;

 protected:
  int AxisOf(const Shape& table) const { return *ResolveAxis(options.axis, Count(table)); }

  struct Roles {
    Labels table, ids, rows;
  };

  Roles LabelsFor(const TensorType& table, const TensorType& ids) const {
    Roles labels{Consecutive(table.rank()), Consecutive(ids.rank(), table.rank())};
    labels.rows = Splice(labels.table, AxisOf(table.shape), labels.ids);
    return labels;
  }

  // Launches a kernel between a piece of the table, which covers `box`, and what the ids select
  // along `axis`.
  template <class Direction>
  static void Launch(const Piece& piece, const Box& box, const Shape& table, int axis,
                     const Operand& from, const Operand& to) {
    PlanBuilder& plan = piece.plan();
    if (to.layout.size() == 0) return;
    const Operand ids = AsIdList(plan, piece.input(1));
    plan.Launch(Direction{{box.begin[axis], table[axis]}}, {AsRows(plan, from, box, axis), ids},
                {AsRows(plan, to, box, axis)});
  }
};

class GatherGrad final : public Cloneable<GatherGrad, Lookup> {
 public:
  OperatorInfo info() const override {
    return {.name = "gather_grad", .inputs = "dy, ids, table", .unread_inputs = {2, 3}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[2]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Roles labels = LabelsFor(node.in[2], node.in[1]);
    return node.Follow({.inputs = {labels.rows, labels.ids, labels.table},
                        .outputs = {labels.table},
                        .running = true});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{gather(node.grads[0], node.inputs[1], options)};
  }

  void LowerPiece(Piece& piece) const override {
    const bool typed = piece.plan().OnGpu(piece.position());
    const Operand dy = typed ? piece.input(0) : piece.plan().As(DType::kF32, piece.input(0));
    if (Relay relay = piece.relay(); relay.shared()) return Advance(piece, dy, relay);
    const Operand sums =
        typed ? piece.NewOutput() : piece.Temporary(DType::kF32, piece.output_box(0).shape);
    Launch<GatherGradKernel>(piece, piece.output_box(0), piece.whole_output(0),
                             AxisOf(piece.whole_output(0)), dy, sums);
    piece.ConvertToOutput(sums);
  }

 private:
  // The table goes to the rows, or the rows go to where the table ends, whichever moves less.
  void Advance(Piece& piece, const Operand& dy, Relay& relay) const {
    PlanBuilder& plan = piece.plan();
    const Box box = piece.output_box(0);
    const int axis = AxisOf(box.shape);
    const int at = dy.layout.size() < ElementCount(box.shape) ? relay.finisher() : piece.position();
    Operand& sums = relay.Next().open;
    const bool accumulates = sums.buffer != kNone;
    if (!relay.finishes() && dy.layout.size() == 0) return;
    sums = accumulates ? plan.On(at, sums) : plan.New(at, DType::kF32, box.shape);
    if (sums.layout.size() > 0) {
      const Operand table = AsRows(plan, sums, box, axis);
      std::vector<Operand> inputs = {plan.On(at, AsRows(plan, dy, box, axis)),
                                     plan.On(at, AsIdList(plan, piece.input(1)))};
      if (accumulates) inputs.push_back(table);
      plan.Launch(GatherGradKernel{{box.begin[axis], piece.whole_output(0)[axis]}, accumulates},
                  std::move(inputs), {table});
    }
    if (relay.finishes()) piece.SetOutput(sums);
  }
};

class Gather final : public Cloneable<Gather, Lookup> {
 public:
  OperatorInfo info() const override {
    return {"gather", "table, ids", "NumPy's take: the table's entries at the ids, along an axis.",
            Kind::kGather};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const int axis, ResolveAxis(options.axis, in[0].rank()));
    ABSL_RETURN_IF_ERROR(RequireIntegers("ids", in[1]));
    return Types{{in[0].dtype, Splice(in[0].shape, axis, in[1].shape)}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Roles labels = LabelsFor(node.in[0], node.in[1]);
    return node.Follow(
        {.inputs = {labels.table, labels.ids}, .outputs = {labels.rows}, .exact = labels.table});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{
        Apply(With<GatherGrad>(options), {node.grads[0], node.inputs[1], node.inputs[0]})};
  }

  void LowerPiece(Piece& piece) const override {
    const Operand& table = piece.input(0);
    const int axis = AxisOf(table.shape());
    if (table.layout.rank() == 2 && axis == 0 && !table.layout.IsDense() &&
        table.layout.Transposed().IsDense() && piece.input(1).layout.size() < table.shape()[0]) {
      return GatherColumns(piece);
    }
    const Operand rows = piece.plan().OnGpu(piece.position())
                             ? piece.Temporary(table.dtype(), piece.output_box(0).shape)
                             : piece.NewOutput();
    Launch<GatherKernel>(piece, piece.input_box(0), piece.whole_input(0), axis, table, rows);
    piece.ConvertToOutput(rows);
  }

 private:
  // A model may store its embeddings only as the transposed matrix of its head. Picking columns of
  // that saves a copy of the whole table in every run.
  static void GatherColumns(Piece& piece) {
    const auto transposed = [](const Operand& x) { return x.With(x.layout.Transposed()); };
    const Operand matrix = transposed(piece.input(0));
    const Operand columns =
        piece.Temporary(matrix.dtype(), {matrix.shape()[0], piece.input(1).layout.size()});
    Box box = piece.input_box(0);
    Shape whole = piece.whole_input(0);
    for (Shape* sizes : {&box.begin, &box.shape, &whole}) std::ranges::reverse(*sizes);
    Launch<GatherKernel>(piece, box, whole, 1, matrix, columns);
    piece.ConvertToOutput(piece.plan().Reshape(transposed(columns), piece.output_box(0).shape));
  }
};

}  // namespace

Var ScatterRows(Var dy, Var ids, Var table) { return Apply(GatherGrad(), {dy, ids, table}); }

void RegisterGather(Builtins& builtins) {
  builtins.operators.Add(Gather());
  RegisterScatter(builtins);
}

}  // namespace internal

Var gather(Arg table, Arg ids, GatherOptions options) {
  return Apply(internal::With<internal::Gather>(options), {table, ids});
}

}  // namespace plait
