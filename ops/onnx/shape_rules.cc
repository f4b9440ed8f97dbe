// Operators that make tensors, or change their shapes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "plait/ops/dropout/dropout.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

Value Literal(NodeContext& n) {
  const auto stored = [&](const absl::StatusOr<Tensor>& tensor, DType dtype) {
    return Value::Stored(n.graph, n.node.outputs.at(0), Must(Must(tensor).To(dtype)), false);
  };
  if (const auto value = n.Find<StoredValue>("value")) {
    return stored(TensorOf(*value, n.scope.path), DTypeOfCode(value->type));
  }
  if (const auto value = n.Find<int64_t>("value_int")) return Integer(n.graph, *value);
  if (const auto value = n.Find<double>("value_float")) {
    return stored(Tensor::Of<double>({}, {*value}), DType::kF32);
  }
  if (const auto list = n.Find<Shape>("value_ints")) {
    return stored(Tensor::Of({Count(*list)}, *list), DType::kI64);
  }
  if (const auto list = n.Find<std::vector<double>>("value_floats")) {
    return stored(Tensor::Of({Count(*list)}, *list), DType::kF32);
  }
  Refuse("only dense tensors of numbers are supported");
}

Value Filled(NodeContext& n) {
  const std::optional<StoredValue> given = n.Find<StoredValue>("value");
  const Tensor value = given ? TensorOf(*given, n.scope.path) : Must(Tensor::Of<float>({}, {0}));
  if (value.size() != 1) Refuse("its value must have one element");
  return Expanded(Value::Stored(n.graph, "", value.View(Layout::Dense(value.dtype(), {})), false),
                  n[0].ToSizes());
}

// Returns how many steps it takes to reach or pass the end of a span.
DimExpr StepsOver(const DimExpr& span, const DimExpr& step) {
  if (!step.NeverNegative() && !(0 - step).NeverNegative()) {
    Refuse("the sign of its step depends on a named dim");
  }
  const DimExpr sign = step.NeverNegative() ? 1 : -1;
  return (Larger(span * sign, 0) + step * sign - 1) / (step * sign);
}

DimExpr LengthOfFloatRange(const NodeContext& n) {
  const auto at = [&](int input) { return Must(n[input].Evaluate().Values<double>()).at(0); };
  if (std::ranges::all_of(n.all(), &Value::fixed)) {
    const double steps = std::ceil((at(1) - at(0)) / at(2));
    if (!(std::abs(steps) < 0x1p48)) Refuse("it has no end");
    return static_cast<int64_t>(std::max(steps, 0.0));
  }
  // With a named dim, it counts in the largest unit that makes the three numbers whole.
  for (int64_t parts = 1; parts <= int64_t{1} << 36; parts *= 2) {
    DimExprs units;
    for (int input = 0; input < 3; ++input) {
      if (const std::optional<DimExpr> whole = n[input].whole()) {
        units.push_back(*whole * parts);
      } else if (const double scaled = at(input) * static_cast<double>(parts);
                 scaled == std::trunc(scaled) && std::abs(scaled) < 0x1p60) {
        units.emplace_back(static_cast<int64_t>(scaled));
      }
    }
    if (units.size() == 3) return StepsOver(units[1] - units[0], units[2]);
  }
  Refuse("its start or its step is too fine for a range over a named dim");
}

Value Range(const NodeContext& n) {
  const auto at = [&](int input) { return n[input].ToSizes().at(0); };
  const DimExpr count =
      IsFloat(n[0].dtype()) ? LengthOfFloatRange(n) : StepsOver(at(1) - at(0), at(2));
  Value range = CastTo(n[0].dtype(), Value::Arange(n.graph, count));
  if (n[2].number() != 1) range = range * n[2];
  return n[0].number() == 0 ? range : range + n[0];
}

Value ShapeValue(NodeContext& n) {
  const Value all = Value::Known(n.graph, DType::kI64, {n[0].rank()}, n[0].shape());
  return Sliced(all, 0, n.Int("start", 0), n.Int("end", n[0].rank()));
}

Value Reshape(NodeContext& n) {
  const Value& x = n[0];
  DimExprs shape = n[1].ToSizes();
  const bool keeps_zeros = n.Flag("allowzero");
  for (int axis = 0; axis < Count(shape) && !keeps_zeros; ++axis) {
    if (shape[axis] == 0) shape[axis] = x.size(axis);
  }
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = Product(x.shape(), 0, x.rank()) / Product(shape, 0, Count(shape));
  }
  return Reshaped(x, shape);
}

Value Flatten(NodeContext& n) {
  const Value& x = n[0];
  const int64_t given = n.Int("axis", 1);
  const int axis = given == x.rank() ? x.rank() : x.Axis(given);
  return Reshaped(x, {Product(x.shape(), 0, axis), Product(x.shape(), axis, x.rank())});
}

Value Squeeze(NodeContext& n) {
  const Value& x = n[0];
  const std::optional<Shape> axes = n.Ints("axes", 13, 1);
  DimExprs shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!axes && !x.size(axis).number()) {
      Refuse("with no axes, its rank would depend on a named dim");
    }
    const auto names = [&](int64_t named) { return x.Axis(named) == axis; };
    if (axes ? std::ranges::none_of(*axes, names) : x.size(axis) != 1) {
      shape.push_back(x.size(axis));
    }
  }
  return Reshaped(x, shape);
}

Value Unsqueeze(NodeContext& n) {
  Shape axes = n.Ints("axes", 13, 1).value_or(Shape());
  for (int64_t& axis : axes) axis = Must(ResolveAxis(axis, n[0].rank() + Count(axes)));
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) Refuse("it names an axis twice");
  DimExprs shape = n[0].shape();
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return Reshaped(n[0], shape);
}

Value Transpose(NodeContext& n) {
  Shape reversed(n[0].rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return Transposed(n[0], n.Find<Shape>("perm").value_or(reversed));
}

Value Tile(const NodeContext& n) {
  Value x = n[0];
  for (int axis = 0; const DimExpr& repeats : n[1].ToSizes()) {
    if (repeats != 1) {
      DimExprs wide = Unsqueezed(x, x.Axis(axis)).shape();
      wide[axis] = repeats;
      DimExprs merged = x.shape();
      merged[axis] = merged[axis] * repeats;
      x = Reshaped(Expanded(Unsqueezed(x, axis), wide), merged);
    }
    ++axis;
  }
  return x;
}

Values Dropout(NodeContext& n) {
  n.Ignore("ratio");
  const int64_t seed = n.Int("seed", 0);
  const std::optional<double> training = n.has(2) ? n[2].number() : 0;
  const std::optional<double> rate = n.has(1) ? n[1].number() : 0.5;
  if (training == 0 || rate == 0) {
    return {n[0], Expanded(Value::Known(n.graph, DType::kBool, {}, {1}), n[0].shape())};
  }
  if (!training || !rate) Refuse("ratio and training_mode must be constants");
  if (n.wants(1) && n.scope.readers[n.node.outputs[1]] > 0) {
    Refuse("its mask cannot be read in training mode");
  }
  // The importer merges equal nodes, so each gets a seed of its own.
  const DropoutOptions options{*rate, seed ^ std::ssize(n.scope.values) << 32};
  const Value y =
      Value::Built({n[0]}, [=](const std::vector<Var>& x) { return dropout(x[0], options); });
  return {y, y};
}

}  // namespace

Rules ShapeRules() {
  return {
      {"Concat", PLAIT_RULE(Joined(n.all(), n.Int("axis")))},
      {"Constant", PLAIT_RULE(Literal(n))},
      {"ConstantOfShape", PLAIT_RULE(Filled(n))},
      {"Dropout", Dropout},
      {"Expand", PLAIT_RULE(Expanded(n[0], n[1].ToSizes()))},
      {"Flatten", PLAIT_RULE(Flatten(n))},
      {"Identity", PLAIT_RULE(n[0])},
      {"Range", PLAIT_RULE(Range(n))},
      {"Reshape", PLAIT_RULE(Reshape(n))},
      {"Shape", PLAIT_RULE(ShapeValue(n))},
      {"Size", PLAIT_RULE(Integer(n.graph, Product(n[0].shape(), 0, n[0].rank())))},
      {"Squeeze", PLAIT_RULE(Squeeze(n))},
      {"Tile", PLAIT_RULE(Tile(n))},
      {"Transpose", PLAIT_RULE(Transpose(n))},
      {"Unsqueeze", PLAIT_RULE(Unsqueeze(n))},
  };
}

}  // namespace plait::internal::onnx
