// Elementwise operators and reductions.
#include <cmath>
#include <limits>
#include <numeric>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/integers.h"
#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

Value Folded(const NodeContext& n, Value (*combine)(const Value&, const Value&)) {
  const Values all = n.all();
  return std::accumulate(all.begin() + 1, all.end(), all[0], combine);
}

Value IsNaN(const Value& x) { return Not(Equal(x, x)); }

Value IsInf(NodeContext& n) {
  // Nothing equals NaN, which therefore stands for an infinity that is not asked for.
  const auto equals = [&](const char* asked, double infinity) {
    return Equal(n[0], n[0].Scalar(n.Flag(asked, true) ? infinity : std::nan("")).Rounded());
  };
  return Maximum(equals("detect_positive", HUGE_VAL), equals("detect_negative", -HUGE_VAL));
}

Value AtMost(const Value& a, const Value& b) {
  return IsFloat(a.dtype()) ? Maximum(Less(a, b), Equal(a, b)) : Not(Less(b, a));
}

Value Quotient(const Value& a, const Value& b) {
  if (IsFloat(a.dtype()) || (a.elements() && b.elements())) return a / b;
  Refuse("integers are divided only where they follow from shapes and constants");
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

Value Converted(NodeContext& n, DType dtype) {
  for (const char* only_for_f8 : {"saturate", "round_mode"}) n.Ignore(only_for_f8);
  return CastTo(dtype, n[0]);
}

Value Gelu(NodeContext& n) {
  const bool approximate = n.Word("approximate", {"none", "tanh"}) == "tanh";
  return Value::Computed({n[0]}, [&](const auto& in) { return gelu(in[0], {approximate}); });
}

Value Swish(const Value& x, double alpha) {
  return alpha == 1 ? Unary(silu, x) : x * Unary(sigmoid, x * x.Scalar(alpha));
}

// It reverses the order of the elements' values, and undoes itself.
Value Mirrored(const Value& x) {
  if (x.dtype() == DType::kBool) return Not(x);
  return IsFloat(x.dtype()) ? -x : x.Scalar(x.dtype() == DType::kU8 ? 255 : -1) - x;
}

Value Reduce(NodeContext& n, Reduction how, const Value& x) {
  std::vector<int64_t> axes =
      n.Ints("axes", n.node.op == "ReduceSum" ? 13 : 18, 1).value_or(Shape());
  const bool keepdims = n.Flag("keepdims", true);
  if (!n.Flag("noop_with_empty_axes") && axes.empty()) {
    axes.resize(x.rank());
    std::iota(axes.begin(), axes.end(), 0);
  }
  return axes.empty() ? x : Reduced(how, x, axes, keepdims);
}

Value Mean(NodeContext& n) {
  const Value& x = n[0];
  if (IsFloat(x.dtype())) return Reduce(n, Reduction::kMean, x);
  const Value total = Reduce(n, Reduction::kSum, CastTo(DType::kI64, x));
  const Value one = total.Scalar(1);
  const Value count = Reduce(n, Reduction::kSum, Expanded(one, x.shape()));
  return CastTo(x.dtype(), IntegerQuotient(total, Maximum(count, one)));
}

Value Norm(NodeContext& n) {
  const DType dtype = n[0].dtype();
  const Value x = IsFloat(dtype) ? n[0] : CastTo(DType::kI64, n[0]);
  const Value squares = Reduce(n, Reduction::kSum, x * x);
  // relu changes no value here, but makes the gradient of a norm of 0 be 0, as in PyTorch.
  return IsFloat(dtype) ? Unary(sqrt, Unary(relu, squares)) : CastTo(dtype, IntegerRoot(squares));
}

// Returns the first or the last place that has the largest value. NaN counts as the largest.
Value PlaceOfLargest(NodeContext& n, const Value& x) {
  const int axis = x.Axis(n.Int("axis", 0));
  Value wins = Equal(x, Reduced(Reduction::kMax, x, {axis}, true));
  if (IsFloat(x.dtype())) wins = Maximum(wins, IsNaN(x));
  const Value places = Unsqueezed(Value::Arange(n.graph, x.size(axis)), 1, x.rank() - axis - 1);
  const bool keepdims = n.Flag("keepdims", true);
  const auto last_of = [&](const Value& order) {
    return Reduced(Reduction::kMax, Where(wins, order, places.Scalar(0)), {axis}, keepdims);
  };
  if (n.Flag("select_last_index")) return last_of(places);
  const Value end = Integer(n.graph, x.size(axis) - 1);
  return end - last_of(end - places);
}

// Returns, for each place on the last axis, the sum of the elements before it. That is a product
// with a triangle. Each of the `levels` cuts the axis into blocks, so that no triangle is large.
Value SumsBefore(const Value& x, int levels) {
  constexpr int64_t kBlock = 32;
  const DimExpr& length = x.size(-1);
  if (levels == 0 || x.rank() == kMaxRank || length.number().value_or(kBlock + 1) <= kBlock) {
    const Value to = Value::Arange(x.graph(), length);
    return Multiplied(x, CastTo(x.dtype(), Less(Unsqueezed(to, 1), to)));
  }
  const DimExpr count = (length + kBlock - 1) / kBlock;
  DimExprs shape = x.shape();
  shape.back() = count * kBlock - length;
  const Value padded = Joined({x, Expanded(x.Scalar(0), shape)}, -1);
  shape.back() = count;
  shape.emplace_back(kBlock);
  const Value blocks = Reshaped(padded, shape);
  const Value starts = SumsBefore(Reduced(Reduction::kSum, blocks, {-1}, false), levels - 1);
  const Value sums = SumsBefore(blocks, 0) + Unsqueezed(starts, x.rank());
  return Reshaped(Sliced(Reshaped(sums, padded.shape()), -1, 0, length), x.shape());
}

Value RunningSum(NodeContext& n) {
  const int axis = n[0].Axis(n[1].ToIntegers().at(0));
  if (IsFloat(n[0].dtype())) Refuse("only integers are summed");
  const Value x = Swapped(n[0], axis, -1);
  const bool exclusive = n.Flag("exclusive");
  const bool reverse = n.Flag("reverse");
  Value sums = SumsBefore(x, 3);
  if (exclusive == reverse) sums = sums + x;
  // Integers wrap, so this difference is exact.
  if (reverse) sums = Reduced(Reduction::kSum, x, {-1}, true) - sums;
  return Swapped(sums, axis, -1);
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
  rules.erase("");
  return rules;
}

}  // namespace

Rules MathRules() {
  Rules rules = {
      {"Abs", PLAIT_RULE(Absolute(n[0]))},
      {"Add", PLAIT_RULE(n[0] + n[1])},
      {"And", PLAIT_RULE(n[0] * n[1])},
      {"ArgMax", PLAIT_RULE(PlaceOfLargest(n, n[0]))},
      {"ArgMin", PLAIT_RULE(PlaceOfLargest(n, Mirrored(n[0])))},
      {"Cast", PLAIT_RULE(Converted(n, DTypeOfCode(n.Int("to"))))},
      {"CastLike", PLAIT_RULE(Converted(n, n[1].dtype()))},
      {"Clip", PLAIT_RULE(Clip(n))},
      {"CumSum", PLAIT_RULE(RunningSum(n))},
      {"Div", PLAIT_RULE(Quotient(n[0], n[1]))},
      {"Equal", PLAIT_RULE(Equal(n[0], n[1]))},
      {"Gelu", PLAIT_RULE(Gelu(n))},
      {"Greater", PLAIT_RULE(Less(n[1], n[0]))},
      {"GreaterOrEqual", PLAIT_RULE(AtMost(n[1], n[0]))},
      {"IsInf", PLAIT_RULE(IsInf(n))},
      {"IsNaN", PLAIT_RULE(IsNaN(n[0]))},
      {"Less", PLAIT_RULE(Less(n[0], n[1]))},
      {"LessOrEqual", PLAIT_RULE(AtMost(n[0], n[1]))},
      {"Max", PLAIT_RULE(Folded(n, Maximum))},
      {"Min", PLAIT_RULE(Folded(n, Minimum))},
      {"Mul", PLAIT_RULE(ScaledIntegerProduct(n).value_or(n[0] * n[1]))},
      {"Neg", PLAIT_RULE(-n[0])},
      {"Not", PLAIT_RULE(Not(n[0]))},
      {"Or", PLAIT_RULE(Maximum(n[0], n[1]))},
      {"Pow", PLAIT_RULE(Power(n[0], n[1]))},
      {"Reciprocal", PLAIT_RULE(n[0].Scalar(1) / n[0])},
      {"ReduceL2", PLAIT_RULE(Norm(n))},
      {"ReduceMax", PLAIT_RULE(Reduce(n, Reduction::kMax, n[0]))},
      {"ReduceMean", PLAIT_RULE(Mean(n))},
      {"ReduceMin", PLAIT_RULE(Reduce(n, Reduction::kMin, n[0]))},
      {"ReduceSum", PLAIT_RULE(Reduce(n, Reduction::kSum, n[0]))},
      {"Sub", PLAIT_RULE(n[0] - n[1])},
      {"Sum", PLAIT_RULE(Folded(n, operator+))},
      {"Swish", PLAIT_RULE(Swish(n[0], n.Float("alpha", 1)))},
      {"Where", PLAIT_RULE(Where(n[0], n[1], n[2]))},
      {"Xor", PLAIT_RULE(Not(Equal(n[0], n[1])))},
  };
  rules.merge(FunctionRules());
  return rules;
}

}  // namespace plait::internal::onnx
