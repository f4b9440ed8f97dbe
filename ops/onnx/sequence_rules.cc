// Sequences, whose lengths must follow from constants.
#include "plait/graph/ir/program.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

const Values& ItemsOf(const NodeContext& n) {
  if (n.Any(0).items() == nullptr) Refuse("its first input must be a sequence");
  return *n.Any(0).items();
}

// Returns a position among the items, which may be up to `last`.
int64_t PositionOf(const NodeContext& n, int input, int64_t last) {
  const int64_t count = Count(ItemsOf(n));
  const int64_t given = n.has(input) ? n[input].ToIntegers().at(0) : last;
  if (given < -count || given > last) {
    Refuse("position ", given, " is out of range for ", count, " items");
  }
  return given < 0 ? given + count : given;
}

Value Inserted(const NodeContext& n) {
  Values items = ItemsOf(n);
  items.insert(items.begin() + PositionOf(n, 2, Count(items)), n[1]);
  return Value::Sequence(n.graph, std::move(items));
}

Value Concatenated(const NodeContext& n) {
  Values items = ItemsOf(n);
  const int64_t axis = n.Int("axis");
  for (Value& item : items) {
    if (n.Flag("new_axis")) item = Unsqueezed(item, Must(ResolveAxis(axis, item.rank() + 1)));
  }
  return Joined(items, axis);
}

Value SplitToSequence(const NodeContext& n) {
  const Value& x = n[0];
  const int axis = x.Axis(n.Int("axis", 0));
  DimExprs lengths = n.has(1) ? n[1].ToSizes() : DimExprs{1};
  if (!n.has(1) || n[1].rank() == 0) {
    const DimExpr each = lengths[0];
    const std::optional<int64_t> count = Must((x.size(axis) + each - 1) / each).number();
    if (!count) Refuse("the number of its parts depends on a named dim");
    if (*count > Program::kMaxNodes) Refuse("it has too many parts");
    lengths.assign(*count, each);
  }
  Values items;
  for (DimExpr begin = 0; const DimExpr& length : lengths) {
    const Value part = Sliced(x, axis, begin, begin + length);
    DimExprs shape = part.shape();
    if (!n.has(1) && !n.Flag("keepdims", true)) shape.erase(shape.begin() + axis);
    items.push_back(Reshaped(part, shape));
    begin = begin + length;
  }
  return Value::Sequence(n.graph, std::move(items));
}

}  // namespace

Rules SequenceRules() {
  return {
      {"ConcatFromSequence", PLAIT_RULE(Concatenated(n)), "axis new_axis"},
      {"SequenceAt", PLAIT_RULE(ItemsOf(n).at(PositionOf(n, 1, Count(ItemsOf(n)) - 1))), "",
       "sequence =position"},
      {"SequenceConstruct", PLAIT_RULE(Value::Sequence(n.graph, n.all()))},
      {"SequenceEmpty", PLAIT_RULE(Value::Sequence(n.graph, {})), "dtype"},
      {"SequenceInsert", PLAIT_RULE(Inserted(n)), "", "sequence tensor =position"},
      {"SequenceLength", PLAIT_RULE(Integer(n.graph, Count(ItemsOf(n))))},
      {"SplitToSequence", PLAIT_RULE(SplitToSequence(n)), "axis keepdims", "input =split"},
  };
}

}  // namespace plait::internal::onnx
