#include "plait/ops/transfer/transfer.h"

#include <array>
#include <utility>

#include "plait/comm/collectives/collectives.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/shape/operators.h"

namespace plait {
namespace internal {
namespace {

const Operand& PinnedOperand(const Pieces& pinned) {
  return pinned.at[pinned.distribution.device.value_or(0)];
}

// Sums the gradients of an all-gather's outputs and splits the sum like its inputs.
class AllGatherGrad final : public Cloneable<AllGatherGrad> {
 public:
  AllGatherGrad(int64_t axis, int pieces) : axis_(axis), pieces_(pieces) {}

  OperatorInfo info() const override {
    const int pieces = static_cast<int>(pieces_);
    return {.name = "all_gather_grad",
            .inputs = "pieces, dy...",
            .outputs = pieces,
            .unread_inputs = {0, pieces}};
  }
  Attributes attributes() override { return {{"axis", &axis_}, {"pieces", &pieces_}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    Types types;
    for (int i = 0; i < pieces_; ++i) types.push_back(in[i]);
    return types;
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    ShardingChoice placed = node.AsPlaced({});
    placed.outputs.assign(placed.inputs.begin(), placed.inputs.begin() + pieces_);
    return placed;
  }

  void Lower(Lowering& node) const override {
    std::vector<Operand> terms;
    for (const Pieces* dy : std::span(node.inputs).subspan(pieces_)) {
      terms.push_back(PinnedOperand(*dy));
    }
    std::vector<Operand> parts;
    for (int i = 0; i < pieces_; ++i) {
      Piece owner(node, node.outputs[i]->distribution.device.value_or(0));
      const Operand unwanted{kNone, Layout::Dense(terms[0].dtype(), owner.whole_output(i))};
      parts.push_back(node.needed[i] ? owner.NewOutput(i) : unwanted);
    }
    ReduceScatter(node.plan, terms, *ResolveAxis(axis_, terms[0].layout.rank()), parts);
  }

 private:
  int64_t axis_;
  int64_t pieces_;
};

class AllGatherOp final : public Cloneable<AllGatherOp> {
 public:
  explicit AllGatherOp(AllGatherOptions options = {}) : options_(options) {}

  OperatorInfo info() const override {
    return {.name = "all_gather",
            .inputs = "pieces...",
            .summary = "For each pinned input, the concatenation of all on its comp node.",
            .outputs = OperatorInfo::kOnePerInput};
  }
  Attributes attributes() override {
    static constexpr std::array<std::string_view, 4> kSchedules = {"auto", "doubling", "ring",
                                                                   "direct"};
    return {{"axis", &options_.axis}, {"schedule", Choice(&options_.schedule, kSchedules)}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(const SymbolicType joined, Concatenation(in, options_.axis));
    return Types(in.size(), joined);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    std::vector<Distribution> outputs;
    for (int i = 0; i < node.in.size(); ++i) {
      const std::optional<int> device = node.in[i].distribution.device;
      if (!device) {
        return BadInput(node.in.NameOf(i),
                        " is not pinned to a device; pin it with copy, or gather a sharded var "
                        "with redistribute");
      }
      outputs.push_back(Distribution::Pinned(node.out[i].shape, *device));
    }
    return node.AsPlaced(std::move(outputs));
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    std::vector<Var> inputs = node.inputs;
    for (const Var& dy : node.grads) {
      if (dy) inputs.push_back(dy);
    }
    return AddNode(std::make_shared<AllGatherGrad>(options_.axis, Count(node.inputs)), inputs, {});
  }

  void Lower(Lowering& node) const override {
    std::vector<Operand> pieces;
    pieces.reserve(node.inputs.size());
    for (const Pieces* input : node.inputs) pieces.push_back(PinnedOperand(*input));
    const int axis = *ResolveAxis(options_.axis, pieces[0].layout.rank());
    for (int i = 0; Operand& whole : AllGather(node.plan, pieces, axis, options_.schedule)) {
      Piece(node, node.plan.CompNodeOf(whole)).SetOutput(whole, i++);
    }
  }

 private:
  AllGatherOptions options_;
};

// These operators only ask for a placement of their input. `Partition` moves the data, in the
// forward and the backward pass.
class Move : public Operator {
 public:
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    ABSL_ASSIGN_OR_RETURN(const Distribution target,
                          Distribution::Resolve(placement(), node.mesh, node.in[0].shape));
    return ShardingChoice{{target}, {target}};
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override { return node.grads; }
  void LowerPiece(Piece& piece) const override { piece.SetOutput(piece.input(0)); }

 private:
  virtual Placement placement() const = 0;
};

class CopyOp final : public Cloneable<CopyOp, Move> {
 public:
  explicit CopyOp(int64_t device = 0) : device_(device) {}
  OperatorInfo info() const override {
    return {"copy", "x", "x, whole, pinned to a mesh position.", Kind::kIdentity};
  }
  Attributes attributes() override { return {{"device", &device_, Attribute::kRequired}}; }

 private:
  Placement placement() const override { return Placement::Pinned(device_); }

  int64_t device_;
};

class RedistributeOp final : public Cloneable<RedistributeOp, Move> {
 public:
  explicit RedistributeOp(Placement placement = {}) : placement_(std::move(placement)) {}
  OperatorInfo info() const override {
    return {"redistribute", "x", "x, with a new placement.", Kind::kIdentity};
  }
  Attributes attributes() override { return {{"placement", &placement_, Attribute::kRequired}}; }

 private:
  Placement placement() const override { return placement_; }

  Placement placement_;
};

}  // namespace

void RegisterTransfer(Builtins& builtins) {
  builtins.operators.Add(AllGatherOp());
  builtins.operators.Add(CopyOp());
  builtins.operators.Add(RedistributeOp());
}

}  // namespace internal

std::vector<Var> all_gather(const std::vector<Var>& pieces, AllGatherOptions options,
                            SourceLocation where) {
  return internal::AddNode(std::make_shared<internal::AllGatherOp>(options), pieces, where);
}

Var copy(Arg x, int64_t device) { return internal::Apply(internal::CopyOp(device), {x}); }

Var redistribute(Arg x, Placement placement) {
  if (placement.device && placement.axes.empty()) return copy(x, *placement.device);
  return internal::Apply(internal::RedistributeOp(std::move(placement)), {x});
}

}  // namespace plait
