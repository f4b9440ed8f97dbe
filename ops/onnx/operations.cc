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

// Returns the layout of known elements.
Layout LayoutOf(const Value& x) {
  return Layout::Dense(x.dtype(), NumbersOf(x.shape()).value_or(Shape()));
}

// Returns the known elements that a view of them has.
Value Viewed(const Value& x, const Layout& view) {
  DimExprs elements;
  for (int64_t i = 0; i < view.size(); ++i) {
    int64_t at = view.offset;
    for (int64_t axis = view.rank() - 1, rest = i; axis >= 0; rest /= view.shape[axis--]) {
      at += rest % view.shape[axis] * view.strides[axis];
    }
    elements.push_back(ElementsOf(x)[at]);
  }
  return Value::Known(x.graph(), x.dtype(), {view.shape.begin(), view.shape.end()}, elements);
}

DimExprs BroadcastWith(const Value& x, const DimExprs& shape) {
  return Must(ShapeContext(x.graph().program(), {}, nullptr).Broadcast(x.shape(), shape));
}

// This says whether an elementwise operator may round floats.
enum class Kind : uint8_t { kExact, kArithmetic };

using Fold = DimExpr (*)(const DimExprs&);

std::optional<DimExprs> FoldElements(const Values& in, const DimExprs& shape, Fold fold) {
  const int64_t count = TrackedCount(shape).value_or(-1);
  if (count < 0 || !std::ranges::all_of(in, IsKnown)) return std::nullopt;
  Values broadcast;
  for (const Value& x : in) broadcast.push_back(Expanded(x, shape));
  DimExprs elements;
  for (int64_t i = 0; i < count; ++i) {
    DimExprs operands;
    for (const Value& x : broadcast) operands.push_back(ElementsOf(x)[i]);
    elements.push_back(fold(operands));
  }
  return elements;
}

// Returns `fold` of the inputs' elements if those are known, and otherwise the node that `build`
// adds.
Value Pointwise(const Values& in, DType dtype, Kind kind, Fold fold, const Build& build) {
  DimExprs shape;
  for (const Value& x : in) shape = BroadcastWith(x, shape);
  try {
    if (const std::optional<DimExprs> elements = FoldElements(in, shape, fold)) {
      return Value::Known(in[0].graph(), dtype, shape, *elements);
    }
  } catch (const Refusal&) {
    // Numbers that overflow a size are left to the node, whose integers wrap.
    if (!std::ranges::all_of(in, &Value::fixed)) throw;
  }
  return (kind == Kind::kExact ? Value::Exact : Value::Computed)(in, build);
}

DimExpr SignedQuotient(const DimExpr& a, const DimExpr& b) {
  return (0 - b).NeverNegative() ? (0 - a) / (0 - b) : a / b;
}

DimExpr FlooredQuotient(const DimExpr& a, const DimExpr& b) {
  if (b != 0 && (0 - b).NeverNegative()) return FlooredQuotient(0 - a, 0 - b);
  return Larger(a, 0) / b - (Larger(0 - a, 0) + b - 1) / b;
}

Var Divide(Var a, Var b) { return IsFloat(a.dtype()) ? div(a, b) : div_trunc(a, b); }

// The remainder that has the sign of b.
Var FlooredRemainder(Var a, Var b) {
  const Var rest = fmod(a, b);
  const Var agrees = maximum(logical_not(rest), equal(less(rest, 0), less(b, 0)));
  return where(agrees, rest, rest + b);
}

Var FlooredDivide(Var a, Var b) { return div_trunc(a - FlooredRemainder(a, b), b); }

DimExpr Differ(const DimExpr& a, const DimExpr& b) { return IsLess(a, b) + IsLess(b, a); }

Value CastElements(DType dtype, const Value& x) {
  if (x.has_unrounded()) return CastTo(dtype, x.Wide());
  const auto folded = [&] {
    return Value::Stored(x.graph(), "", Must(Cast(x.Evaluate(), dtype)), false);
  };
  if (dtype == DType::kF64) return x.fixed() ? folded() : Value::Double(CastTo(DType::kF32, x));
  if (x.approximation() != nullptr) {
    if (!IsFloat(dtype)) Refuse("it would round f64 values that Plait holds only as f32");
    return CastTo(dtype, *x.approximation());
  }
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
  const Value result = x.number() || (x.fixed() && TrackedCount(x.shape()) && IsTracked(dtype))
                           ? folded()
                           : Value::Built({x}, [&](const auto& in) { return cast(in[0], dtype); });
  return x.dtype() == DType::kF32 ? result.WithUnrounded(x) : result;
}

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
PLAIT_BINARY(operator/, a.dtype(), kArithmetic, Divide, SignedQuotient(x[0], x[1]))
PLAIT_BINARY(operator%, a.dtype(), kExact, fmod, x[0] - x[1] * SignedQuotient(x[0], x[1]))
PLAIT_BINARY(FloorQuotient, a.dtype(), kExact, FlooredDivide, FlooredQuotient(x[0], x[1]))
PLAIT_BINARY(Modulo, a.dtype(), kArithmetic, FlooredRemainder,
             x[0] - x[1] * FlooredQuotient(x[0], x[1]))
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
  const Fold of_bool = [](const DimExprs& in) { return 1 - in[0]; };
  const Fold of_number = [](const DimExprs& in) { return 1 - Differ(in[0], 0); };
  return Pointwise({x}, DType::kBool, Kind::kExact, x.dtype() == DType::kBool ? of_bool : of_number,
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

void RequireCastable(DType dtype, bool varies) {
  if (IsGraphType(dtype) || (dtype == DType::kF64 && !varies)) return;
  Refuse("it computes in ", dtype, ", which Plait does ",
         dtype == DType::kF64 ? "only on constants and shapes" : "not");
}

Value CastTo(DType dtype, const Value& x) {
  if (dtype == x.dtype() && !x.four_bits()) return x;
  RequireCastable(dtype, x.varies());
  if (const Fraction* exact = x.fraction()) {
    if (IsFloat(dtype)) return CastElements(dtype, x).WithFraction(*exact);
    return CastTo(dtype,
                  dtype == DType::kBool ? exact->numerator : exact->numerator / exact->denominator);
  }
  Value result = CastElements(dtype, x);
  if (!IsKnown(x) || x.fixed() || !IsFloat(dtype)) return result;
  return result.WithFraction({CastTo(DType::kI64, x), Expanded(Integer(x.graph(), 1), x.shape())});
}

Value Reshaped(const Value& x, const DimExprs& shape) {
  if (shape == x.shape()) return x;
  if (IsKnown(x) && TrackedCount(shape)) {
    return Value::Known(x.graph(), x.dtype(), shape, ElementsOf(x));
  }
  return Value::Exact({x}, [&](const auto& in) { return reshape(in[0], DimsOf(shape)); });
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
  if (IsKnown(x) && TrackedCount(both)) {
    return Viewed(x, LayoutOf(x).Broadcast(NumbersOf(both).value_or(Shape())));
  }
  return Value::Exact({x}, [&](const auto& in) { return expand(in[0], DimsOf(shape)); });
}

Value Transposed(const Value& x, const std::vector<int64_t>& perm) {
  if (std::ranges::equal(perm, std::views::iota(0, x.rank()))) return x;
  Value result = Value::Exact({x}, [&](const auto& in) { return transpose(in[0], perm); });
  if (!IsKnown(x)) return result;
  std::vector<int> axes(perm.size());
  std::ranges::transform(perm, axes.begin(), [&](int64_t axis) { return x.Axis(axis); });
  return Viewed(x, LayoutOf(x).Permute(axes));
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
  if (const auto first = begin.number(), count = shape[x.Axis(axis)].number();
      IsKnown(x) && first && count) {
    return Viewed(x, LayoutOf(x).Slice(x.Axis(axis), *first, *count));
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
  const bool picks_rows = IsKnown(table) && table.Axis(axis) == 0 && ids.fixed();
  DimExprs shape = ids.shape();
  if (picks_rows) shape.insert(shape.end(), table.shape().begin() + 1, table.shape().end());
  if (!picks_rows || !TrackedCount(ids.shape()) || !TrackedCount(shape)) {
    return Value::Exact({table, ids}, [&](const auto& in) { return gather(in[0], in[1], {axis}); });
  }
  const Layout all = LayoutOf(table);
  const int64_t length = all.shape[0];
  DimExprs elements;
  for (const int64_t id : ids.ToIntegers()) {
    if (id < -length || id >= length) Refuse("id ", id, " is out of range for an axis of ", length);
    const Value row = Viewed(table, all.Slice(0, id < 0 ? id + length : id, 1));
    std::ranges::copy(ElementsOf(row), std::back_inserter(elements));
  }
  return Value::Known(table.graph(), table.dtype(), shape, elements);
}

Value Along(Graph& graph, const DimExpr& count, int axis, int rank) {
  return Unsqueezed(Value::Arange(graph, count), 1, rank - axis - 1);
}

Value Repeated(const Value& x, int axis, const DimExpr& times, bool each) {
  if (times == 1) return x;
  const int added = axis + (each ? 1 : 0);
  DimExprs wide = Unsqueezed(x, added).shape();
  wide[added] = times;
  DimExprs merged = x.shape();
  merged[axis] = merged[axis] * times;
  return Reshaped(Expanded(Unsqueezed(x, added), wide), merged);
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
