#include "plait/graph/passes/unroll.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/loop.h"

namespace plait::internal {
namespace {

// This gives an output of a loop its last value. It keeps the count, so that an analysis can see
// which dims that value depends on.
class Unrolled final : public Cloneable<Unrolled> {
 public:
  explicit Unrolled(Dim count) : count_(std::move(count)) {}

  OperatorInfo info() const override { return {"unrolled", "x"}; }
  Attributes attributes() override { return {{"count", &count_}}; }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Elementwise(/*linear=*/true);
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override { return node.grads; }
  void LowerPiece(Piece& piece) const override { piece.SetOutput(piece.input(0)); }

 private:
  Dim count_;
};

bool IsControlFlow(const Node& node) {
  return AsLoop(node) != nullptr || dynamic_cast<const Carried*>(node.op.get()) != nullptr;
}

// Goes through the nodes from the last, so it meets an outer loop before those in its body, and
// never unrolls one that nothing needs. A loop's turns take its place among the pending nodes.
class Unroller {
 public:
  Unroller(Program& program, const DimSizes& sizes)
      : program_(program), sizes_(sizes), nesting_(program) {}

  absl::Status Run() && {
    const std::vector<VarId> results = program_.Results();
    const VarId first_copy = Count(program_.vars);
    vars_.resize(first_copy);
    for (Node& node : std::exchange(program_.nodes, {})) Push(std::move(node));
    for (const VarId result : results) ++vars_[result].reads;
    while (!pending_.empty()) {
      Node node = std::move(pending_.back());
      pending_.pop_back();
      if (std::ranges::none_of(node.outputs, [&](VarId var) { return vars_[var].reads > 0; })) {
        continue;
      }
      if (IsControlFlow(node)) {
        const absl::Status expanded = Expand(node);
        if (!expanded.ok()) return Annotate(program_.Label(node), expanded);
      } else {
        for (const VarId input : node.inputs) ++vars_[input].reads;
        program_.nodes.push_back(std::move(node));
      }
    }
    std::ranges::reverse(program_.nodes);
    JoinConcats(first_copy);
    for (const Node& node : program_.nodes) {
      const absl::Status inferred = InferTypes(program_, node);
      if (!inferred.ok()) return Annotate(program_.Label(node), inferred);
    }
    return absl::OkStatus();
  }

 private:
  struct Usage {
    int producer = kNone;  // This is an index into `pending_`.
    int reads = 0;
  };

  void Push(Node node) {
    nesting_.Add(node);
    vars_.resize(program_.vars.size());
    for (const VarId output : node.outputs) vars_[output].producer = Count(pending_);
    pending_.push_back(std::move(node));
  }

  std::set<int> BodyOf(std::vector<VarId> needed, const std::string& index) {
    std::set<int> body;
    while (!needed.empty()) {
      const VarId var = needed.back();
      needed.pop_back();
      const int producer = vars_[var].producer;
      if (!nesting_.Around(var).contains(index) || !body.insert(producer).second) continue;
      std::ranges::copy(pending_[producer].inputs, std::back_inserter(needed));
    }
    return body;
  }

  absl::Status Expand(const Node& node) {
    const Loop* loop = AsLoop(node);
    if (loop == nullptr) return BadInput("it is read from outside its loop");
    const std::string index = loop->index.value_or(Dim()).name;
    const auto middle = node.inputs.begin() + Count(node.outputs);
    std::vector<VarId> values(node.inputs.begin(), middle);
    const std::vector<VarId> next(middle, node.inputs.end());
    const std::set<int> body = BodyOf(next, index);
    ABSL_ASSIGN_OR_RETURN(int64_t count, SizeOf(loop->count, sizes_));
    if (body.empty()) count = std::min<int64_t>(count, 1);
    if (count > room_ / std::max(Count(body), 1)) {
      return PastLimit("its ", count, " turns take the graph past the limit of ",
                       Program::kMaxNodes, " nodes");
    }
    for (int64_t turn = 0; turn < count; ++turn, room_ -= Count(body)) {
      Copies copies;
      for (const int at : body) {
        ABSL_RETURN_IF_ERROR(Copy(pending_[at], index, turn, values, copies));
      }
      values = next;
      Redirect(values, copies);
    }
    const auto op = std::make_shared<Unrolled>(loop->count);
    for (int i = 0; i < Count(values); ++i) Push({op, {values[i]}, {node.outputs[i]}, node.where});
    return absl::OkStatus();
  }

  using Copies = std::unordered_map<VarId, VarId>;

  static void Redirect(std::vector<VarId>& vars, const Copies& copies) {
    for (VarId& var : vars) {
      if (const auto copy = copies.find(var); copy != copies.end()) var = copy->second;
    }
  }

  absl::Status Copy(Node node, const std::string& index, int64_t turn,
                    const std::vector<VarId>& values, Copies& copies) {
    const auto* carried = dynamic_cast<const Carried*>(node.op.get());
    if (carried != nullptr && carried->index.name == index) {
      if (carried->output < 0 || carried->output >= Count(values)) {
        return BadInput("it has no output ", carried->output, " for ", program_.Label(node));
      }
      copies[node.outputs[0]] = values[carried->output];
      return absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(BindDims(node, [&](const Dim& dim) {
      if (!NamesIn(dim).contains(index)) return dim;
      return DimExpr::Of(dim).Substitute(DimSizes{{index, turn}}).dim();
    }));
    Redirect(node.inputs, copies);
    for (VarId& output : node.outputs) {
      copies[output] = program_.NewVar(absl::StrCat(program_.NameOf(output), "[", turn, "]"));
    }
    Redirect(node.outputs, copies);
    Push(std::move(node));
    return absl::OkStatus();
  }

  // A concat that grows at each turn would copy its first parts again and again.
  void JoinConcats(VarId first_copy) {
    std::unordered_map<VarId, Node*> concats;
    for (Node& node : program_.nodes) {
      if (node.op->info().kind != Kind::kConcat || node.outputs[0] < first_copy) continue;
      const auto found = concats.find(node.inputs[0]);
      if (found != concats.end() && found->second->op == node.op) {
        std::vector<VarId>& parts = found->second->inputs;
        parts.insert(parts.end(), node.inputs.begin() + 1, node.inputs.end());
        node.inputs = std::move(parts);
        found->second->outputs.clear();
      }
      if (vars_[node.outputs[0]].reads == 1) concats[node.outputs[0]] = &node;
    }
    std::erase_if(program_.nodes, [](const Node& node) { return node.outputs.empty(); });
  }

  Program& program_;
  const DimSizes& sizes_;
  LoopNesting nesting_;
  std::vector<Node> pending_;
  std::vector<Usage> vars_;
  int64_t room_ = Program::kMaxNodes;
};

}  // namespace

absl::StatusOr<Program> Unroll(Program program, const DimSizes& sizes) {
  if (std::ranges::any_of(program.nodes, IsControlFlow)) {
    ABSL_RETURN_IF_ERROR(Unroller(program, sizes).Run());
  }
  return program;
}

}  // namespace plait::internal
