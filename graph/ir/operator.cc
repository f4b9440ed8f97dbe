#include "plait/graph/ir/operator.h"

#include <algorithm>

namespace plait::internal {

absl::Status OperatorInfo::CheckInputCount(int count) const {
  const auto most = inputs.empty() ? 0 : std::ranges::count(inputs, ',') + 1;
  const auto least = most - std::ranges::count(inputs, '?');
  if (count >= least && (count <= most || inputs.ends_with("..."))) return absl::OkStatus();
  return BadInput("it takes ", most == 0 ? "no inputs" : absl::StrCat("the inputs (", inputs, ")"),
                  " but is given ", count);
}

absl::StatusOr<ShardingChoice> Operator::Place(const ShardingContext& node) const {
  AxisRule rule;
  for (int i = 0; i < node.in.size(); ++i) rule.inputs.emplace_back(node.in[i].rank(), kWhole);
  for (int i = 0; i < node.out.size(); ++i) rule.outputs.emplace_back(node.out[i].rank(), kWhole);
  return node.Follow(rule);
}

absl::StatusOr<Gradients> Operator::Gradient(const Backward& /*node*/) const {
  return BadInput(info().name, " has no gradient rule");
}

void Operator::Lower(Lowering& node) const {
  for (Piece& piece : node.pieces()) LowerPiece(piece);
}

Attributes AttributesOf(const Operator& op) { return const_cast<Operator&>(op).attributes(); }

std::string FormatAttributes(const Operator& op) {
  std::string text;
  for (const Attribute& attribute : AttributesOf(op)) {
    const std::string value = Format(attribute);
    if (value != "null") absl::StrAppend(&text, " ", attribute.name, "=", value);
  }
  return text;
}

std::vector<Var> ApplyAll(const Operator& op, std::initializer_list<Arg> inputs) {
  return AddNode(op.Clone(), std::vector<Var>(inputs.begin(), inputs.end()), inputs.begin()->where);
}

Var Apply(const Operator& op, std::initializer_list<Arg> inputs) { return ApplyAll(op, inputs)[0]; }

}  // namespace plait::internal
