// Moves the slice that takes the last token from the logits to as early a node as it can.
#include <algorithm>
#include <map>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/operator.h"
#include "plait/ops/cache/decoder.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal {
namespace {

class LastToken {
 public:
  // The program must have no outputs, so that what is live is what its states need.
  LastToken(Program& program, std::vector<AxisRule> rules)
      : program_(program),
        rules_(std::move(rules)),
        needed_whole_(program.LiveVars()),
        producers_(program.vars.size(), kNone) {
    for (int i = 0; const Node& node : program.nodes) producers_[node.outputs[0]] = i++;
  }

  bool IsSequence(VarId var, int axis) const {
    return (*program_.vars[var].symbolic_shape)[axis] == DimExpr::Named(Decoder::kSequence);
  }

  Var Of(VarId var, int axis) {
    Var& last = made_[{var, axis}];
    if (!last && !needed_whole_[var] && producers_[var] != kNone) last = FromInputs(var, axis);
    if (!last) last = slice(Var(&program_, var), {axis, -1});
    return last;
  }

 private:
  // Returns null unless each token's part of the var comes from that token's part of the inputs.
  Var FromInputs(VarId var, int axis) {
    Node node = program_.nodes[producers_[var]];
    const AxisRule& rule = rules_[producers_[var]];
    const int label = rule.outputs[0][axis];
    if (label == kWhole || std::ranges::count(rule.coupled, label) > 0 || !ToOneToken(node)) {
      return {};
    }
    std::vector<Var> inputs;
    bool has_tokens = false;
    for (int i = 0; const VarId input : node.inputs) {
      const Labels& labels = rule.inputs[i++];
      const auto own = static_cast<int>(std::ranges::find(labels, label) - labels.begin());
      const bool labelled = own < Count(labels);
      if (labelled && !IsSequence(input, own)) return {};
      inputs.push_back(labelled ? Of(input, own) : Var(&program_, input));
      has_tokens = has_tokens || labelled;
    }
    if (!has_tokens) return {};
    return AddNode(node.op, inputs, {})[0].Named(std::exchange(program_.vars[var].name, ""));
  }

  // Only a reshape may name the sequence, and only once.
  static bool ToOneToken(Node& node) {
    int allowed = node.op->info().kind == Kind::kReshape ? 1 : 0;
    const auto one = [&](const Dim& dim) -> absl::StatusOr<Dim> {
      if (!NamesIn(dim).contains(Decoder::kSequence)) return dim;
      if (dim == Decoder::kSequence && allowed-- > 0) return 1;
      return absl::FailedPreconditionError("");
    };
    return BindDims(node, one).ok();
  }

  Program& program_;
  const std::vector<AxisRule> rules_;
  const std::vector<bool> needed_whole_;
  std::vector<int> producers_;
  std::map<std::pair<VarId, int>, Var> made_;
};

}  // namespace

absl::Status KeepLastToken(Program& decoder) {
  const DimSizes sizes = {{Decoder::kSequence, 3}, {Decoder::kWindow, 7}, {Decoder::kCapacity, 11}};
  ABSL_ASSIGN_OR_RETURN(std::vector<AxisRule> rules, AxisRulesOf(decoder, sizes));
  const VarId all = std::exchange(decoder.outputs, {})[0].var;
  const DimExprs shape = *decoder.vars[all].symbolic_shape;
  if (shape.size() != 3 || shape[0] != 1 || !shape[2].number()) {
    return BadInput("logits (output): it must have the axes [batch, sequence, vocabulary]");
  }
  LastToken last_token(decoder, std::move(rules));
  const Var last =
      last_token.IsSequence(all, 1) ? last_token.Of(all, 1) : slice(Var(&decoder, all), {1, -1});
  const Var logits = reshape(cast(last, DType::kF32), {1, shape[2].dim()});
  decoder.outputs = {{Decoder::kLogits, logits.Named(Decoder::kLogits).id()}};
  return decoder.status;
}

}  // namespace plait::internal
