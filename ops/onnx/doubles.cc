#include "plait/ops/onnx/doubles.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plait/ops/onnx/support.h"

namespace plait::internal::onnx {
namespace {

struct DoubleFunction {
  std::string_view op;
  double (*of)(double a, double b);
  // An error of one f32 rounding in an input could change the result by much more than that.
  bool is_sensitive = false;
};

#define PLAIT_OF(...) \
  []([[maybe_unused]] double a, [[maybe_unused]] double b) -> double { return __VA_ARGS__; }
constexpr auto kDoubleFunctions = std::to_array<DoubleFunction>({
    {"Abs", PLAIT_OF(std::abs(a))},
    {"Add", PLAIT_OF(a + b)},
    {"Ceil", PLAIT_OF(std::ceil(a)), true},
    {"Cos", PLAIT_OF(std::cos(a)), true},
    {"Div", PLAIT_OF(a / b)},
    {"Equal", PLAIT_OF(a == b ? 1 : 0), true},
    {"Exp", PLAIT_OF(std::exp(a))},
    {"Floor", PLAIT_OF(std::floor(a)), true},
    {"Greater", PLAIT_OF(a > b ? 1 : 0), true},
    {"GreaterOrEqual", PLAIT_OF(a >= b ? 1 : 0), true},
    {"Less", PLAIT_OF(a < b ? 1 : 0), true},
    {"LessOrEqual", PLAIT_OF(a <= b ? 1 : 0), true},
    {"Log", PLAIT_OF(std::log(a))},
    {"Max", PLAIT_OF(a > b || std::isnan(a) ? a : b)},
    {"Min", PLAIT_OF(a < b || std::isnan(a) ? a : b)},
    {"Mod", PLAIT_OF(std::fmod(a, b)), true},
    {"Mul", PLAIT_OF(a * b)},
    {"Neg", PLAIT_OF(-a)},
    {"Pow", PLAIT_OF(std::pow(a, b))},
    {"Reciprocal", PLAIT_OF(1 / a)},
    {"Round", PLAIT_OF(std::nearbyint(a)), true},
    {"Sin", PLAIT_OF(std::sin(a)), true},
    {"Sqrt", PLAIT_OF(std::sqrt(a))},
    {"Sub", PLAIT_OF(a - b)},
});
#undef PLAIT_OF

bool IsDouble(const Value& x) { return x.dtype() == DType::kF64; }

Values WithEachDouble(Values values, const std::function<Value(const Value&)>& change) {
  for (Value& x : values) x = IsDouble(x) ? change(x) : x;
  return values;
}

Value Narrowed(const Value& x) { return CastTo(DType::kF32, x); }

Value Reinterpreted(DType dtype, const Value& x) {
  const Tensor dense = Must(x.Evaluate().To(x.dtype()));
  Layout layout = dense.layout();
  layout.dtype = dtype;
  return Value::Stored(x.graph(), "", dense.View(layout), false);
}

Value StoredDoubles(Graph& graph, const Shape& shape, std::vector<double> values) {
  return Value::Stored(graph, "", Must(Tensor::Of(shape, std::move(values))), false);
}

void RequireFewDoubles(int64_t count) {
  if (count > 1 << 25) Refuse("it would compute ", count, " elements of f64 while it is imported");
}

Value Evaluated(const DoubleFunction& function, const Values& inputs, const Shape& shape) {
  RequireFewDoubles(ElementCount(shape));
  const auto elements = [&](const Value& x) {
    const Tensor own = Must(Cast(x.Evaluate(), DType::kF64));
    return Must(own.View(own.layout().Broadcast(shape)).Values<double>());
  };
  std::vector<double> result = elements(inputs[0]);
  for (size_t i = inputs.size() > 1 ? 1 : 0; i < inputs.size(); ++i) {
    std::ranges::transform(result, elements(inputs[i]), result.begin(), function.of);
  }
  return StoredDoubles(inputs[0].graph(), shape, std::move(result));
}

}  // namespace

Values WithDoubles(const NodeContext& n, Values (*translate)(const NodeContext&)) {
  const Values inputs = n.given();
  const auto is_weight = [](const Value& x) { return IsDouble(x) && x.is_weight(); };
  if (std::ranges::none_of(inputs, IsDouble) || std::ranges::any_of(inputs, is_weight)) {
    return translate(n);
  }
  const auto apply = [&](const Values& given) { return translate(n.With(given))[0]; };
  if (OnlyMoves(n.node.op)) return {MovedDoubles(inputs, apply)};
  const auto* function = std::ranges::find(kDoubleFunctions, n.node.op, &DoubleFunction::op);
  if (function == kDoubleFunctions.end() || !IsDouble(inputs[0])) return translate(n);
  RequireCastable(DType::kF64, std::ranges::any_of(inputs, &Value::varies));
  const Value rough = apply(WithEachDouble(inputs, Narrowed));
  if (std::ranges::all_of(inputs, &Value::fixed)) {
    const Value exact = Evaluated(*function, inputs, NumbersOf(rough.shape()).value_or(Shape()));
    return {IsFloat(rough.dtype()) ? exact : CastTo(rough.dtype(), exact)};
  }
  if (function->is_sensitive) {
    Refuse("it needs all the digits of f64 values that depend on named dims");
  }
  return {Value::Double(rough)};
}

Value MovedDoubles(const Values& inputs, const std::function<Value(const Values&)>& move) {
  if (std::ranges::none_of(inputs, IsDouble)) return move(inputs);
  const Value rough = move(WithEachDouble(inputs, Narrowed));
  if (!rough.fixed() || !std::ranges::all_of(inputs, &Value::fixed)) return Value::Double(rough);
  const auto as_bits = [](const Value& x) { return Reinterpreted(DType::kI64, x); };
  return Reinterpreted(DType::kF64, move(WithEachDouble(inputs, as_bits)));
}

Value RangeOfDoubles(const Value& start, const Value& step, const DimExpr& count) {
  const std::optional<int64_t> length = count.number();
  if (!length || !start.fixed() || !step.fixed()) {
    const Value steps = Narrowed(Value::Arange(start.graph(), count));
    return Value::Double(steps * Narrowed(step) + Narrowed(start));
  }
  RequireFewDoubles(*length);
  const double first = Must(start.Evaluate().Values<double>()).at(0);
  const double gap = Must(step.Evaluate().Values<double>()).at(0);
  std::vector<double> values(*length);
  for (double i = 0; double& value : values) value = first + i++ * gap;
  return StoredDoubles(start.graph(), {*length}, std::move(values));
}

}  // namespace plait::internal::onnx
