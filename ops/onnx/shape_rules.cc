// Operators that make tensors, or change their shapes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "plait/ops/dropout/dropout.h"
#include "plait/ops/onnx/doubles.h"
#include "plait/ops/onnx/fractions.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

Value Literal(const NodeContext& n) {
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

Value Filled(const NodeContext& n) {
  const std::optional<StoredValue> given = n.Find<StoredValue>("value");
  const Tensor value = given ? TensorOf(*given, n.scope.path) : Must(Tensor::Of<float>({}, {0}));
  if (value.size() != 1) Refuse("its value must have one element");
  const Value scalar =
      Value::Stored(n.graph, "", value.View(Layout::Dense(value.dtype(), {})), false);
  return MovedDoubles({scalar}, [&](const Values& in) { return Expanded(in[0], n[0].ToSizes()); });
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
  // With a named dim, it counts in a unit that makes the three numbers whole.
  DimExprs numerators;
  Shape denominators;
  int64_t parts = 1;
  for (const Value& x : n.all()) {
    const std::optional<Fraction> fraction = FractionOf(x);
    const int64_t own = fraction ? fraction->denominator.ToSizes().at(0).number().value_or(0) : 0;
    if (!fraction || own == 0 || own / std::gcd(own, parts) > (int64_t{1} << 40) / parts) {
      Refuse("its bounds and its step are not simple enough for a range over a named dim");
    }
    numerators.push_back(fraction->numerator.ToSizes().at(0));
    parts = std::lcm(parts, denominators.emplace_back(own));
  }
  const auto units = [&](int input) {
    return numerators.at(input) * (parts / denominators.at(input));
  };
  return StepsOver(units(1) - units(0), units(2));
}

Value Range(const NodeContext& n) {
  const auto at = [&](int input) { return n[input].ToSizes().at(0); };
  const DimExpr count =
      IsFloat(n[0].dtype()) ? LengthOfFloatRange(n) : StepsOver(at(1) - at(0), at(2));
  if (n[0].dtype() == DType::kF64) return RangeOfDoubles(n[0], n[2], count);
  Value range = CastTo(n[0].dtype(), Value::Arange(n.graph, count));
  if (n[2].number() != 1) range = range * n[2];
  return n[0].number() == 0 ? range : range + n[0];
}

Value ShapeValue(const NodeContext& n) {
  const Value all = Value::Known(n.graph, DType::kI64, {n[0].rank()}, n[0].shape());
  return Sliced(all, 0, n.Int("start", 0), n.Int("end", n[0].rank()));
}

Value Reshape(const NodeContext& n) {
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

Value Flatten(const NodeContext& n) {
  const Value& x = n[0];
  const int64_t given = n.Int("axis", 1);
  const int axis = given == x.rank() ? x.rank() : x.Axis(given);
  return Reshaped(x, {Product(x.shape(), 0, axis), Product(x.shape(), axis, x.rank())});
}

Value Squeeze(const NodeContext& n) {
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

Value Unsqueeze(const NodeContext& n) {
  Shape axes = n.Ints("axes", 13, 1).value_or(Shape());
  for (int64_t& axis : axes) axis = Must(ResolveAxis(axis, n[0].rank() + Count(axes)));
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) Refuse("it names an axis twice");
  DimExprs shape = n[0].shape();
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return Reshaped(n[0], shape);
}

Value Transpose(const NodeContext& n) {
  Shape reversed(n[0].rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return Transposed(n[0], n.Find<Shape>("perm").value_or(reversed));
}

Value Tile(const NodeContext& n) {
  Value x = n[0];
  for (int axis = 0; const DimExpr& repeats : n[1].ToSizes()) {
    x = Repeated(x, x.Axis(axis++), repeats, /*each=*/false);
  }
  return x;
}

// Moves squares of pixels between the channels and the two axes of space.
Value Shuffled(const NodeContext& n, bool to_space) {
  const Value& x = n[0];
  const DimExpr side = n.Int("blocksize");
  if (x.rank() != 4) Refuse("its input needs four axes");
  const DimExprs& in = x.shape();
  if (!to_space) {
    const Value squares = Reshaped(x, {in[0], in[1], in[2] / side, side, in[3] / side, side});
    return Reshaped(Transposed(squares, {0, 3, 5, 1, 2, 4}),
                    {in[0], in[1] * side * side, in[2] / side, in[3] / side});
  }
  const DimExpr channels = in[1] / (side * side);
  const Value squares =
      n.Word("mode", "DCR") == "DCR"
          ? Transposed(Reshaped(x, {in[0], side, side, channels, in[2], in[3]}), {0, 3, 4, 1, 5, 2})
          : Transposed(Reshaped(x, {in[0], channels, side, side, in[2], in[3]}),
                       {0, 1, 4, 2, 5, 3});
  return Reshaped(squares, {in[0], channels, in[2] * side, in[3] * side});
}

Values Dropout(const NodeContext& n) {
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
  const DropoutOptions options{*rate, seed ^ (std::ssize(n.scope.values) + n.scope.nested_work)
                                                 << 32};
  const Value y =
      Value::Built({n[0]}, [=](const std::vector<Var>& x) { return dropout(x[0], options); });
  return {y, y};
}

}  // namespace

Rules ShapeRules() {
  return {
      {"Concat", PLAIT_RULE(Joined(n.all(), n.Int("axis"))), "axis"},
      {"Constant", PLAIT_RULE(Literal(n)), "value value_float value_floats value_int value_ints"},
      {"ConstantOfShape", PLAIT_RULE(Filled(n)), "value", "=shape"},
      {"DepthToSpace", PLAIT_RULE(Shuffled(n, /*to_space=*/true)), "blocksize mode=DCR|CRD"},
      {"Dropout", Dropout, "ratio seed", "data =ratio =training_mode"},
      {"Expand", PLAIT_RULE(Expanded(n[0], n[1].ToSizes())), "", "input =shape"},
      {"Flatten", PLAIT_RULE(Flatten(n)), "axis"},
      {"Identity", PLAIT_RULE(n.Any(0))},
      {"Range", PLAIT_RULE(Range(n)), "", "=start =limit =delta"},
      {"Reshape", PLAIT_RULE(Reshape(n)), "allowzero", "data =shape"},
      {"Shape", PLAIT_RULE(ShapeValue(n)), "end start"},
      {"Size", PLAIT_RULE(Integer(n.graph, Product(n[0].shape(), 0, n[0].rank())))},
      {"SpaceToDepth", PLAIT_RULE(Shuffled(n, /*to_space=*/false)), "blocksize"},
      {"Squeeze", PLAIT_RULE(Squeeze(n)), "axes", "data =axes"},
      {"Tile", PLAIT_RULE(Tile(n)), "", "input =repeats"},
      {"Transpose", PLAIT_RULE(Transpose(n)), "perm"},
      {"Unsqueeze", PLAIT_RULE(Unsqueeze(n)), "axes", "data =axes"},
  };
}

}  // namespace plait::internal::onnx
