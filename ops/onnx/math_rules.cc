// Elementwise arithmetic.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal::onnx {
namespace {

Value Folded(const NodeContext& n, Value (*combine)(const Value&, const Value&)) {
  const Values all = n.all();
  return std::accumulate(all.begin() + 1, all.end(), all[0], combine);
}

Value IsNaN(const Value& x) { return Not(Equal(x, x)); }

Value IsInf(const NodeContext& n) {
  // Nothing equals NaN, which therefore stands for an infinity that is not asked for.
  const auto equals = [&](const char* asked, double infinity) {
    return Equal(n[0], n[0].Scalar(n.Flag(asked, true) ? infinity : std::nan("")).Rounded());
  };
  return Maximum(equals("detect_positive", HUGE_VAL), equals("detect_negative", -HUGE_VAL));
}

Value AtMost(const Value& a, const Value& b) {
  return IsFloat(a.dtype()) ? Maximum(Less(a, b), Equal(a, b)) : Not(Less(b, a));
}

Value Mod(const NodeContext& n) { return n.Flag("fmod") ? n[0] % n[1] : Modulo(n[0], n[1]); }

Value Sign(const Value& x) {
  const Value zero = x.Scalar(0);
  const Value rest = IsFloat(x.dtype()) ? Unary(stop_grad, x) : zero;
  return Where(Less(zero, x), x.Scalar(1), Where(Less(x, zero), x.Scalar(-1), rest));
}

Value RealPower(const Value& x, const Value& y) {
  return Value::Computed({x, CastTo(x.dtype(), y)},
                         [](const auto& in) { return pow(in[0], in[1]); });
}

Value Power(const Value& x, const Value& y) {
  const double exponent = y.rank() <= x.rank() ? y.number().value_or(0) : 0;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!IsFloat(x.dtype())) Refuse("integers are raised only to the constants 2 and 3");
  const Value base = x.dtype() == y.dtype() ? x : CastTo(DType::kF32, x);
  if (IsFloat(y.dtype()) || std::abs(y.number().value_or(0x1p24)) < 0x1p24) {
    return CastTo(x.dtype(), RealPower(base, y));
  }
  // An f32 exponent past 2^24 is always even, so the sign comes from the integer's lowest byte.
  const Value one = base.Scalar(1);
  const Value negative = Less(Minimum(base, one / base), base.Scalar(0));  // This includes -0.
  const Value sign = RealPower(Where(negative, -one, one), CastTo(DType::kU8, y));
  return CastTo(x.dtype(), sign * RealPower(Where(negative, -base, base), y));
}

double LargestFinite(DType dtype) {
  if (dtype == DType::kF16) return 65504;
  return dtype == DType::kBF16 ? 0x1.FEp127 : std::numeric_limits<float>::max();
}

// A bound that is not given is the end of the type's finite range.
Value Clip(const NodeContext& n) {
  const Value& x = n[0];
  if (!IsFloat(x.dtype())) {
    const Value raised = n.has(1) ? Maximum(x, n[1]) : x;
    return n.has(2) ? Minimum(raised, n[2]) : raised;
  }
  const double end = LargestFinite(x.dtype());
  return Clipped(x, n.has(1) ? n[1] : x.Scalar(-end), n.has(2) ? n[2] : x.Scalar(end));
}

Value Applied(Function function, const Value& x) {
  return Value::Computed({x}, [&](const auto& in) { return ApplyFunction(function, {in[0]}); });
}

// The functions of one input that need no rule of their own.
Rules FunctionRules() {
  Rules rules = {
#define PLAIT_FUNCTION(Id, name, inputs, onnx, ...) \
  {onnx, PLAIT_RULE(Applied(Function::k##Id, n[0]))},
#include "plait/ops/elementwise/functions.inc"
  };
  std::erase_if(rules, [](const Rule& rule) { return rule.op.empty(); });
  return rules;
}

}  // namespace

Rules MathRules() {
  Rules rules = {
      {"Abs", PLAIT_RULE(Absolute(n[0]))},
      {"Add", PLAIT_RULE(n[0] + n[1])},
      {"And", PLAIT_RULE(n[0] * n[1])},
      {"Cast", PLAIT_RULE(CastTo(DTypeOfCode(n.Int("to")), n[0])), "round_mode saturate to"},
      {"CastLike", PLAIT_RULE(CastTo(n[1].dtype(), n[0])), "round_mode saturate"},
      {"Ceil", PLAIT_RULE(-Unary(floor, -n[0]))},
      {"Clip", PLAIT_RULE(Clip(n))},
      {"Div", PLAIT_RULE(n[0] / n[1])},
      {"Equal", PLAIT_RULE(Equal(n[0], n[1]))},
      {"Greater", PLAIT_RULE(Less(n[1], n[0]))},
      {"GreaterOrEqual", PLAIT_RULE(AtMost(n[1], n[0]))},
      {"IsInf", PLAIT_RULE(IsInf(n)), "detect_negative detect_positive"},
      {"IsNaN", PLAIT_RULE(IsNaN(n[0]))},
      {"Less", PLAIT_RULE(Less(n[0], n[1]))},
      {"LessOrEqual", PLAIT_RULE(AtMost(n[0], n[1]))},
      {"Max", PLAIT_RULE(Folded(n, Maximum))},
      {"Mean", PLAIT_RULE(Folded(n, operator+) / n[0].Scalar(Count(n.inputs)))},
      {"Min", PLAIT_RULE(Folded(n, Minimum))},
      {"Mod", PLAIT_RULE(Mod(n)), "fmod"},
      {"Mul", PLAIT_RULE(ScaledIntegerProduct(n).value_or(n[0] * n[1]))},
      {"Neg", PLAIT_RULE(-n[0])},
      {"Not", PLAIT_RULE(Not(n[0]))},
      {"Or", PLAIT_RULE(Maximum(n[0], n[1]))},
      {"Pow", PLAIT_RULE(Power(n[0], n[1]))},
      {"Reciprocal", PLAIT_RULE(n[0].Scalar(1) / n[0])},
      {"Sign", PLAIT_RULE(Sign(n[0]))},
      {"Sub", PLAIT_RULE(n[0] - n[1])},
      {"Sum", PLAIT_RULE(Folded(n, operator+))},
      {"Tan", PLAIT_RULE(Unary(sin, n[0]) / Unary(cos, n[0]))},
      {"Where", PLAIT_RULE(Where(n[0], n[1], n[2]))},
      {"Xor", PLAIT_RULE(Not(Equal(n[0], n[1])))},
  };
  std::ranges::copy(FunctionRules(), std::back_inserter(rules));
  return rules;
}

}  // namespace plait::internal::onnx
