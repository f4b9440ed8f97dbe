// Reductions and running sums.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "plait/ops/cumsum/cumsum.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal::onnx {
namespace {

// It reverses the order of the elements' values, and undoes itself.
Value Mirrored(const Value& x) {
  if (x.dtype() == DType::kBool) return Not(x);
  return IsFloat(x.dtype()) ? -x : x.Scalar(x.dtype() == DType::kU8 ? 255 : -1) - x;
}

std::vector<int64_t> ReducedAxes(const NodeContext& n) {
  std::vector<int64_t> axes =
      n.Ints("axes", n.node.op == "ReduceSum" ? 13 : 18, 1).value_or(Shape());
  if (!n.Flag("noop_with_empty_axes") && axes.empty()) {
    axes.resize(n[0].rank());
    std::iota(axes.begin(), axes.end(), 0);
  }
  return axes;
}

// Combines the elements of a vector one by one, which keeps them known.
Value Accumulated(const NodeContext& n, const Value& x,
                  Value (*combine)(const Value&, const Value&)) {
  Value result = Sliced(x, 0, 0, 1);
  for (int i = 1; i < Count(x.ToSizes()); ++i) result = combine(result, Sliced(x, 0, i, i + 1));
  return n.Flag("keepdims", true) ? result : Reshaped(result, {});
}

bool IsKnownVector(const Value& x, const std::vector<int64_t>& axes) {
  return x.elements() && x.rank() == 1 && x.size(0) != 0 && axes.size() == 1 &&
         x.Axis(axes[0]) == 0;
}

Value Reduce(const NodeContext& n, Reduction how, const Value& x) {
  const std::vector<int64_t> axes = ReducedAxes(n);
  if (IsKnownVector(x, axes)) {
    return Accumulated(n, x, how == Reduction::kSum ? operator+ : how == Reduction::kMax ? Maximum : Minimum);
  }
  return axes.empty() ? x : Reduced(how, x, axes, n.Flag("keepdims", true));
}

Value Total(const NodeContext& n, const Value& x) { return Reduce(n, Reduction::kSum, x); }

Value Mean(const NodeContext& n) {
  const Value& x = n[0];
  if (IsFloat(x.dtype())) return Reduce(n, Reduction::kMean, x);
  const Value total = Total(n, CastTo(DType::kI64, x));
  return CastTo(x.dtype(), total / Total(n, Expanded(total.Scalar(1), x.shape())));
}

// Returns the square root of i64 values, rounded down. A step of Newton's method corrects the root
// in f32, and the remainder settles the last unit.
Value IntegerRoot(const Value& x) {
  const auto whole = [](const Value& v) { return CastTo(DType::kI64, v); };
  Value root = whole(Unary(sqrt, CastTo(DType::kF32, x)));
  const auto gap = [&] { return root + root + x.Scalar(1); };  // To the next square.
  root = root + (x - root * root) / gap();
  const Value rest = x - root * root;
  return root + whole(Not(Less(rest, gap()))) - whole(Less(rest, x.Scalar(0)));
}

Value Norm(const NodeContext& n) {
  const DType dtype = n[0].dtype();
  const Value x = IsFloat(dtype) ? n[0] : CastTo(DType::kI64, n[0]);
  const Value squares = Total(n, x * x);
  // relu changes no value here, but makes the gradient of a norm of 0 be 0, as in PyTorch.
  return IsFloat(dtype) ? Unary(sqrt, Unary(relu, squares)) : CastTo(dtype, IntegerRoot(squares));
}

Value LogSumExp(const NodeContext& n) {
  const Value top = Unary(stop_grad, Reduced(Reduction::kMax, n[0], ReducedAxes(n), true));
  const Value shift = Where(Less(Absolute(top), top.Scalar(HUGE_VAL)), top, top.Scalar(0));
  const Value total = Total(n, Unary(exp, n[0] - shift));
  return Unary(log, total) + Reshaped(shift, total.shape());
}

// Along each axis, every element is multiplied into one place.
Value ProductOf(const NodeContext& n) {
  const std::vector<int64_t> axes = ReducedAxes(n);
  if (IsKnownVector(n[0], axes)) return Accumulated(n, n[0], operator*);
  Value x = n[0];
  for (const int64_t axis : axes) {
    DimExprs shape = x.shape();
    shape[x.Axis(axis)] = 1;
    const Value ids = Expanded(Integer(n.graph, 0), {x.size(axis)});
    x = Value::Computed({Expanded(x.Scalar(1), shape), ids, x}, [&](const auto& in) {
      return scatter(in[0], in[1], in[2], {axis, ScatterReduction::kMul});
    });
  }
  return Reshaped(x, Total(n, n[0]).shape());
}

// Returns the first or the last place that has the largest value. NaN counts as the largest.
Value PlaceOfLargest(const NodeContext& n, const Value& x) {
  const int axis = x.Axis(n.Int("axis", 0));
  Value wins = Equal(x, Reduced(Reduction::kMax, x, {axis}, true));
  if (IsFloat(x.dtype())) wins = Maximum(wins, Not(Equal(x, x)));
  const Value places = Along(n.graph, x.size(axis), axis, x.rank());
  const bool keepdims = n.Flag("keepdims", true);
  const auto last_of = [&](const Value& order) {
    return Reduced(Reduction::kMax, Where(wins, order, places.Scalar(0)), {axis}, keepdims);
  };
  if (n.Flag("select_last_index")) return last_of(places);
  const Value end = Integer(n.graph, x.size(axis) - 1);
  return end - last_of(end - places);
}

Value RunningSum(const NodeContext& n) {
  const int axis = n[0].Axis(n[1].ToIntegers().at(0));
  const bool reverse = n.Flag("reverse");
  Value x = n[0];
  if (n.Flag("exclusive")) {
    DimExprs shape = x.shape();
    shape[axis] = 1;
    const Value zero = Expanded(x.Scalar(0), shape);
    x = reverse ? Sliced(Joined({x, zero}, axis), axis, 1, x.size(axis) + 1)
                : Sliced(Joined({zero, x}, axis), axis, 0, x.size(axis));
  }
  return Value::Computed({x}, [&](const auto& in) { return cumsum(in[0], {axis, reverse}); });
}

Rule Reducing(std::string_view op, Values (*translate)(const NodeContext&)) {
  return {op, translate, "axes keepdims noop_with_empty_axes", "data =axes"};
}

}  // namespace

Rules ReduceRules() {
  return {
      {"ArgMax", PLAIT_RULE(PlaceOfLargest(n, n[0])), "axis keepdims select_last_index"},
      {"ArgMin", PLAIT_RULE(PlaceOfLargest(n, Mirrored(n[0]))), "axis keepdims select_last_index"},
      {"CumSum", PLAIT_RULE(RunningSum(n)), "exclusive reverse", "x =axis"},
      Reducing("ReduceL1", PLAIT_RULE(Total(n, Absolute(n[0])))),
      Reducing("ReduceL2", PLAIT_RULE(Norm(n))),
      Reducing("ReduceLogSum", PLAIT_RULE(Unary(log, Total(n, n[0])))),
      Reducing("ReduceLogSumExp", PLAIT_RULE(LogSumExp(n))),
      Reducing("ReduceMax", PLAIT_RULE(Reduce(n, Reduction::kMax, n[0]))),
      Reducing("ReduceMean", PLAIT_RULE(Mean(n))),
      Reducing("ReduceMin", PLAIT_RULE(Reduce(n, Reduction::kMin, n[0]))),
      Reducing("ReduceProd", PLAIT_RULE(ProductOf(n))),
      Reducing("ReduceSum", PLAIT_RULE(Total(n, n[0]))),
      Reducing("ReduceSumSquare", PLAIT_RULE(Total(n, n[0] * n[0]))),
  };
}

}  // namespace plait::internal::onnx
