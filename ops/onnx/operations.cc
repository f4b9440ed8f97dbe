#include "plait/ops/onnx/operations.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "plait/graph/ir/shape_rule.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/statistics/statistics.h"

namespace plait::internal::onnx {
namespace {

// NOLINTNEXTLINE(*-optional-access)
const DimExprs& ElementsOf(const Value& x) { return x.elements().value(); }
bool IsKnown(const Value& x) { return x.elements().has_value(); }

// Returns how many elements a shape has, if they are few enough to follow.
std::optional<int64_t> TrackedCount(const DimExprs& shape) {
  const int64_t count = ElementCount(shape).number().value_or(-1);
  const bool tracked = NumbersOf(shape) && count >= 0 && count <= kMostTracked;
  return tracked ? std::optional(count) : std::nullopt;
}

DimExprs BroadcastWith(const Value& x, const DimExprs& shape) {
  return Must(ShapeContext(x.graph().program(), {}, nullptr).Broadcast(x.shape(), shape));
}

// This says how an elementwise operator treats floats. Whole numbers stay whole, except in a
// quotient.
enum class Kind : uint8_t { kExact, kArithmetic, kQuotient };

using Fold = DimExpr (*)(const DimExprs&);

std::optional<DimExprs> FoldElements(const Values& in, const DimExprs& shape, Fold fold) {
  const int64_t count = TrackedCount(shape).value_or(-1);
  const auto lines_up = [&](const Value& x) {
    return count >= 0 && IsKnown(x) && (Count(ElementsOf(x)) == 1 || Count(ElementsOf(x)) == count);
  };
  if (!std::ranges::all_of(in, lines_up)) return std::nullopt;
  DimExprs elements;
  for (int64_t i = 0; i < count; ++i) {
    DimExprs operands;
    for (const Value& x : in) operands.push_back(ElementsOf(x)[i % Count(ElementsOf(x))]);
    elements.push_back(fold(operands));
  }
  return elements;
}

std::optional<DimExpr> FoldWhole(const Values& in, Fold fold) {
  DimExprs operands;
  for (const Value& x : in) {
    const std::optional<DimExpr> whole = x.whole();
    if (!whole) return std::nullopt;
    operands.push_back(*whole);
  }
  return Must(fold(operands));
}

// Returns `fold` of the inputs' elements if those are known, and otherwise the node that `build`
// adds.
Value Pointwise(const Values& in, DType dtype, Kind kind, Fold fold, const Build& build) {
  DimExprs shape;
  for (const Value& x : in) shape = BroadcastWith(x, shape);
  std::optional<DimExpr> whole;
  try {
    if (const std::optional<DimExprs> elements = FoldElements(in, shape, fold)) {
      return Value::Known(in[0].graph(), dtype, shape, *elements);
    }
    if (kind != Kind::kQuotient) whole = FoldWhole(in, fold);
  } catch (const Refusal&) {
    // Numbers that overflow a size are left to the node, whose integers wrap.
    if (kind == Kind::kQuotient || !std::ranges::all_of(in, &Value::fixed)) throw;
  }
  return (kind == Kind::kExact ? Value::Exact : Value::Computed)(in, build).WithWhole(whole);
}

DimExpr SignedQuotient(const DimExpr& a, const DimExpr& b) {
  return (0 - b).NeverNegative() ? (0 - a) / (0 - b) : a / b;
}

DimExpr Differ(const DimExpr& a, const DimExpr& b) { return IsLess(a, b) + IsLess(b, a); }

}  // namespace

Value Integer(Graph& graph, const DimExpr& size) {
  return Value::Known(graph, DType::kI64, {}, {size});
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_BINARY(name, result, kind, function, folded)                    \
  Value name(const Value& a, const Value& b) {                                \
    return Pointwise(                                                         \
        {a, b}, result, Kind::kind, [](const DimExprs& x) { return folded; }, \
        [](const auto& x) { return function(x[0], x[1]); });                  \
  }
PLAIT_BINARY(operator+, a.dtype(), kArithmetic, add, x[0] + x[1])
PLAIT_BINARY(operator-, a.dtype(), kArithmetic, sub, x[0] - x[1])
PLAIT_BINARY(operator*, a.dtype(), kArithmetic, mul, x[0] * x[1])
PLAIT_BINARY(operator/, a.dtype(), kQuotient, div, SignedQuotient(x[0], x[1]))
PLAIT_BINARY(Maximum, a.dtype(), kExact, maximum, Larger(x[0], x[1]))
PLAIT_BINARY(Minimum, a.dtype(), kExact, minimum, Smaller(x[0], x[1]))
PLAIT_BINARY(Less, DType::kBool, kExact, less, IsLess(x[0], x[1]))
PLAIT_BINARY(Equal, DType::kBool, kExact, equal, 1 - Differ(x[0], x[1]))
#undef PLAIT_BINARY
// NOLINTEND(bugprone-macro-parentheses)

Value operator-(const Value& x) {
  return Pointwise(
      {x}, x.dtype(), Kind::kExact, [](const DimExprs& in) { return 0 - in[0]; },
      [](const auto& in) { return neg(in[0]); });
}

Value Scaled(const Value& x, double scale) { return scale == 1 ? x : x * x.Scalar(scale); }

Value Absolute(const Value& x) {
  return Pointwise(
      {x}, x.dtype(), Kind::kExact, [](const DimExprs& in) { return Larger(in[0], 0 - in[0]); },
      [](const auto& in) { return abs(in[0]); });
}

Value Clipped(const Value& x, const Value& low, const Value& high) {
  return Pointwise(
      {x, low, high}, x.dtype(), Kind::kExact,
      [](const DimExprs& in) { return Smaller(Larger(in[0], in[1]), in[2]); },
      [](const auto& in) { return clip(in[0], in[1], in[2]); });
}

Value Not(const Value& x) {
  return Pointwise(
      {x}, DType::kBool, Kind::kExact, [](const DimExprs& in) { return 1 - Differ(in[0], 0); },
      [](const auto& in) { return logical_not(in[0]); });
}

Value Where(const Value& condition, const Value& a, const Value& b) {
  return Pointwise(
      {condition, a, b}, a.dtype(), Kind::kExact,
      [](const DimExprs& x) { return x[0] * x[1] + (1 - x[0]) * x[2]; },
      [](const auto& x) { return where(x[0], x[1], x[2]); });
}

Value Unary(Var (*function)(Arg), const Value& x) {
  return Value::Computed({x}, [&](const auto& in) { return function(in[0]); });
}

Value CastTo(DType dtype, const Value& x) {
  if (dtype == x.dtype() && !x.four_bits()) return x;
  if (!IsGraphType(dtype)) Refuse("it computes in ", dtype, ", which Plait does not");
  if (x.has_unrounded()) return CastTo(dtype, x.Wide());
  const auto folded = [&] {
    return Value::Stored(x.graph(), "", Must(Cast(x.Evaluate(), dtype)), false);
  };
  const bool between_integers = !IsFloat(x.dtype()) && !IsFloat(dtype) && dtype != DType::kBool;
  if (!x.has_graph_type()) {
    const bool folds = x.tensor() && x.fixed() && !between_integers;
    return folds ? folded() : CastTo(dtype, x.InGraphType());
  }
  if (IsKnown(x) && dtype == DType::kBool) return Not(Not(x));
  if (IsKnown(x) && IsTracked(dtype)) {
    return Value::Known(x.graph(), dtype, x.shape(), ElementsOf(x));
  }
  if (between_integers && SizeOf(dtype) < SizeOf(x.dtype())) {
    // ONNX keeps the low bits. `cast` would saturate, but a sum over no axes wraps.
    return Value::Built({x}, [&](const auto& in) {
      return sum(in[0], {.axes = std::vector<int64_t>(), .dtype = dtype});
    });
  }
  // A shape may be worked out by way of floats.
  if (const std::optional<DimExpr> whole = x.whole(); whole && dtype == DType::kI64 && !x.fixed()) {
    return Value::Known(x.graph(), dtype, x.shape(), {*whole});
  }
  const Value result = x.number() || (x.fixed() && TrackedCount(x.shape()) && IsTracked(dtype))
                           ? folded()
                           : Value::Built({x}, [&](const auto& in) { return cast(in[0], dtype); });
  if (x.dtype() == DType::kF32) return result.WithUnrounded(x);
  return x.fixed() ? result : result.WithWhole(x.whole());
}

Value Reshaped(const Value& x, const DimExprs& shape) {
  if (shape == x.shape()) return x;
  if (IsKnown(x) && TrackedCount(shape)) {
    return Value::Known(x.graph(), x.dtype(), shape, ElementsOf(x));
  }
  return Value::Exact({x}, [&](const auto& in) { return reshape(in[0], DimsOf(shape)); })
      .WithWhole(x.whole());
}

Value Required(std::string_view role, const Value& x, const DimExprs& shape) {
  if (!ShapeContext(x.graph().program(), {}, nullptr).MayEqual(x.shape(), shape)) {
    Refuse(role, " has shape ", ToString(x.shape()), " but needs ", ToString(shape));
  }
  return Reshaped(x, shape);  // This checks the sizes once named dims have theirs.
}

Value Rows(const Value& x, int axis) {
  DimExprs shape(x.shape().begin(), x.shape().begin() + axis);
  shape.push_back(Product(x.shape(), axis, x.rank()));
  return Reshaped(x, shape);
}

Value Unsqueezed(const Value& x, int axis, int count) {
  DimExprs shape = x.shape();
  shape.insert(shape.begin() + axis, count, 1);
  return Reshaped(x, shape);
}

Value Expanded(const Value& x, const DimExprs& shape) {
  const DimExprs both = BroadcastWith(x, shape);
  if (both == x.shape()) return x;
  if (const auto count = TrackedCount(both); count && IsKnown(x) && ElementsOf(x).size() == 1) {
    return Value::Known(x.graph(), x.dtype(), both, DimExprs(*count, ElementsOf(x)[0]));
  }
  return Value::Exact({x}, [&](const auto& in) { return expand(in[0], DimsOf(shape)); });
}

Value Transposed(const Value& x, const std::vector<int64_t>& perm) {
  if (std::ranges::equal(perm, std::views::iota(0, x.rank()))) return x;
  return Value::Exact({x}, [&](const auto& in) { return transpose(in[0], perm); });
}

Value Swapped(const Value& x, int64_t first, int64_t second) {
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[x.Axis(first)], perm[x.Axis(second)]);
  return Transposed(x, perm);
}

Value Sliced(const Value& x, int64_t axis, const DimExpr& start, const DimExpr& stop) {
  const DimExpr begin = SliceBound(start, x.size(axis));
  const DimExpr end = SliceBound(stop, x.size(axis));
  DimExprs shape = x.shape();
  shape[x.Axis(axis)] = Larger(end - begin, 0);
  if (shape == x.shape()) return x;
  if (const auto first = begin.number(), count = shape[0].number();
      IsKnown(x) && x.rank() == 1 && first && count) {
    const auto from = ElementsOf(x).begin() + *first;
    return Value::Known(x.graph(), x.dtype(), shape, {from, from + *count});
  }
  SliceOptions options{axis, begin == 0 ? 0 : start.dim()};
  if (end != x.size(axis)) options.stop = stop.dim();
  // The start is a source so that the result is not fixed if that depends on a named dim.
  return Value::Exact({x, Integer(x.graph(), begin)},
                      [&](const auto& in) { return slice(in[0], options); });
}

Value Joined(const Values& parts, int64_t axis) {
  const Value& first = parts.at(0);
  if (parts.size() == 1) return first;
  const auto stacks = [&](const Value& part) {
    return IsKnown(part) && part.dtype() == first.dtype() &&
           std::ranges::equal(part.shape() | std::views::drop(1),
                              first.shape() | std::views::drop(1));
  };
  if (first.Axis(axis) == 0 && std::ranges::all_of(parts, stacks)) {
    DimExprs shape = first.shape();
    DimExprs elements;
    shape[0] = 0;
    for (const Value& part : parts) {
      shape[0] = shape[0] + part.size(0);
      std::ranges::copy(ElementsOf(part), std::back_inserter(elements));
    }
    if (TrackedCount(shape)) return Value::Known(first.graph(), first.dtype(), shape, elements);
  }
  return Value::Exact(parts, [&](const auto& in) { return concat(in, axis); });
}

Value Gathered(const Value& table, const Value& ids, int64_t axis) {
  if (!IsKnown(table) || table.rank() != 1 || !ids.fixed() || !TrackedCount(ids.shape())) {
    return Value::Exact({table, ids}, [&](const auto& in) { return gather(in[0], in[1], {axis}); });
  }
  const int64_t length = table.size(axis).number().value_or(0);
  DimExprs elements;
  for (const int64_t id : ids.ToIntegers()) {
    if (id < -length || id >= length) Refuse("id ", id, " is out of range for an axis of ", length);
    elements.push_back(ElementsOf(table)[id < 0 ? id + length : id]);
  }
  return Value::Known(table.graph(), table.dtype(), ids.shape(), elements);
}

Value Reduced(Reduction how, const Value& x, const std::vector<int64_t>& axes, bool keepdims) {
  ReduceOptions options{axes, keepdims};
  if (!IsFloat(x.dtype())) options.dtype = x.dtype();
  if (how == Reduction::kMax || how == Reduction::kMin) {
    return Value::Exact({x}, [&](const auto& in) {
      return (how == Reduction::kMax ? MaxOrLowest : MinOrHighest)(in[0], options);
    });
  }
  return Value::Computed(
      {x}, [&](const auto& in) { return (how == Reduction::kSum ? sum : mean)(in[0], options); });
}

Value SoftmaxWith(SoftmaxOptions options, const Value& x) {
  return Value::Computed({x}, [&](const auto& in) { return softmax(in[0], options); });
}

Value Multiplied(const Value& a, const Value& b, bool transpose_a, bool transpose_b) {
  const auto product = [&](std::optional<DType> dtype) -> Build {
    return [=](const auto& in) { return matmul(in[0], in[1], {transpose_a, transpose_b, dtype}); };
  };
  if (!IsHalf(a.dtype()) || a.has_unrounded() || b.has_unrounded()) {
    return Value::Computed({a, b}, product({}));
  }
  // A product of halves is summed in f32 anyway, and only such operands suit a GPU's tensor cores.
  return Value::Built({a, b}, product({}))
      .WithUnrounded(Value::Built({a, b}, product(DType::kF32)));
}

}  // namespace plait::internal::onnx
