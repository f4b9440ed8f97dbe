#include "plait/ops/onnx/operations.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/statistics/statistics.h"

namespace plait::internal::onnx {
namespace {

// NOLINTNEXTLINE(*-optional-access)
const Sizes& ElementsOf(const Value& x) { return x.elements().value(); }
bool IsKnown(const Value& x) { return x.elements().has_value(); }

// How many elements a shape has, if they are few enough to follow.
std::optional<int64_t> TrackedCount(const Sizes& shape) {
  const auto small = [](const Size& size) {
    return size.number().value_or(kMostTracked + 1) <= kMostTracked;
  };
  if (!std::ranges::all_of(shape, small)) return std::nullopt;
  const int64_t count = Product(shape, 0, Count(shape)).number().value_or(0);
  return count >= 0 && count <= kMostTracked ? std::optional(count) : std::nullopt;
}

// How an elementwise operator treats floats. Whole numbers stay whole, except in a quotient.
enum class Kind : uint8_t { kExact, kArithmetic, kQuotient };

using Fold = Size (*)(const Sizes&);

std::optional<Sizes> FoldElements(const Values& in, const Sizes& shape, Fold fold) {
  const int64_t count = TrackedCount(shape).value_or(-1);
  const auto lines_up = [&](const Value& x) {
    return count >= 0 && IsKnown(x) && (Count(ElementsOf(x)) == 1 || Count(ElementsOf(x)) == count);
  };
  if (!std::ranges::all_of(in, lines_up)) return std::nullopt;
  Sizes elements;
  for (int64_t i = 0; i < count; ++i) {
    Sizes operands;
    for (const Value& x : in) operands.push_back(ElementsOf(x)[i % Count(ElementsOf(x))]);
    elements.push_back(fold(operands));
  }
  return elements;
}

std::optional<Size> FoldWhole(const Values& in, Fold fold) {
  Sizes operands;
  for (const Value& x : in) {
    const std::optional<Size> whole = x.whole();
    if (!whole) return std::nullopt;
    operands.push_back(*whole);
  }
  return fold(operands);
}

// `fold` of the inputs' elements if those are known, and otherwise the node that `build` adds.
Value Pointwise(const Values& in, DType dtype, Kind kind, Fold fold, const Build& build) {
  Sizes shape;
  for (const Value& x : in) shape = Broadcast(shape, x.shape());
  std::optional<Size> whole;
  try {
    if (const std::optional<Sizes> elements = FoldElements(in, shape, fold)) {
      return Value::Known(in[0].graph(), dtype, shape, *elements);
    }
    if (kind != Kind::kQuotient) whole = FoldWhole(in, fold);
  } catch (const Refusal&) {
    // Numbers that overflow a size are left to the node, whose integers wrap.
    if (kind == Kind::kQuotient || !std::ranges::all_of(in, &Value::fixed)) throw;
  }
  return (kind == Kind::kExact ? Value::Exact : Value::Computed)(dtype, shape, in, build)
      .WithWhole(whole);
}

Value Moved(const Values& sources, const Sizes& shape, const Build& build) {
  return Value::Exact(sources[0].dtype(), shape, sources, build);
}

Size Differ(const Size& a, const Size& b) { return IsLess(a, b) + IsLess(b, a); }

}  // namespace

Sizes Broadcast(const Sizes& a, const Sizes& b) {
  if (a.size() < b.size()) return Broadcast(b, a);
  Sizes shape = a;
  for (size_t back = 1; back <= b.size(); ++back) {
    Size& size = shape[a.size() - back];
    const Size& other = b[b.size() - back];
    if (other == 1 || other == size) continue;
    if (size == 1 || (other.number() && !size.number())) {
      size = other;
    } else if (other.number()) {
      Refuse("sizes ", size.dim().size, " and ", other.dim().size, " do not broadcast");
    } else if (!size.number()) {
      size = Broadcast(size, other);
    }
  }
  return shape;
}

Size Clamped(const Size& index, const Size& length) {
  constexpr int64_t kEndless = int64_t{1} << 48;  // Exporters write the largest i64.
  if (index.number().value_or(0) > kEndless) return length;
  if (index.number().value_or(0) < -kEndless) return 0;
  const Size negative = IsLess(index, 0);
  return negative * AtLeastZero(index + length) + (1 - negative) * Smaller(index, length);
}

Value Integer(Graph& graph, const Size& size) {
  return Value::Known(graph, DType::kI64, {}, {size});
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_BINARY(name, result, kind, function, folded)                 \
  Value name(const Value& a, const Value& b) {                             \
    return Pointwise(                                                      \
        {a, b}, result, Kind::kind, [](const Sizes& x) { return folded; }, \
        [](const auto& x) { return function(x[0], x[1]); });               \
  }
PLAIT_BINARY(operator+, a.dtype(), kArithmetic, add, x[0] + x[1])
PLAIT_BINARY(operator-, a.dtype(), kArithmetic, sub, x[0] - x[1])
PLAIT_BINARY(operator*, a.dtype(), kArithmetic, mul, x[0] * x[1])
PLAIT_BINARY(operator/, a.dtype(), kQuotient, div, x[0] / x[1])
PLAIT_BINARY(Maximum, a.dtype(), kExact, maximum, Larger(x[0], x[1]))
PLAIT_BINARY(Minimum, a.dtype(), kExact, minimum, Smaller(x[0], x[1]))
PLAIT_BINARY(Less, DType::kBool, kExact, less, IsLess(x[0], x[1]))
PLAIT_BINARY(Equal, DType::kBool, kExact, equal, 1 - Differ(x[0], x[1]))
#undef PLAIT_BINARY
// NOLINTEND(bugprone-macro-parentheses)

Value operator-(const Value& x) {
  return Pointwise(
      {x}, x.dtype(), Kind::kExact, [](const Sizes& in) { return 0 - in[0]; },
      [](const auto& in) { return neg(in[0]); });
}

Value Absolute(const Value& x) {
  return Pointwise(
      {x}, x.dtype(), Kind::kExact, [](const Sizes& in) { return Larger(in[0], 0 - in[0]); },
      [](const auto& in) { return abs(in[0]); });
}

Value Clipped(const Value& x, const Value& low, const Value& high) {
  return Pointwise(
      {x, low, high}, x.dtype(), Kind::kExact,
      [](const Sizes& in) { return Smaller(Larger(in[0], in[1]), in[2]); },
      [](const auto& in) { return clip(in[0], in[1], in[2]); });
}

Value Not(const Value& x) {
  return Pointwise(
      {x}, DType::kBool, Kind::kExact, [](const Sizes& in) { return 1 - Differ(in[0], 0); },
      [](const auto& in) { return logical_not(in[0]); });
}

Value Where(const Value& condition, const Value& a, const Value& b) {
  return Pointwise(
      {condition, a, b}, a.dtype(), Kind::kExact,
      [](const Sizes& x) { return x[0] * x[1] + (1 - x[0]) * x[2]; },
      [](const auto& x) { return where(x[0], x[1], x[2]); });
}

Value Unary(Var (*function)(Arg), const Value& x) {
  return Value::Computed(x.dtype(), x.shape(), {x},
                         [&](const auto& in) { return function(in[0]); });
}

Value CastTo(DType dtype, const Value& x) {
  if (dtype == x.dtype()) return x;
  if (!IsGraphType(dtype)) Refuse("it computes in ", dtype, ", which Plait does not");
  if (x.has_unrounded()) return CastTo(dtype, x.Wide());
  const auto folded = [&] {
    return Value::Stored(x.graph(), "", Must(Cast(x.Evaluate(), dtype)), false);
  };
  const bool between_integers = !IsFloat(x.dtype()) && !IsFloat(dtype) && dtype != DType::kBool;
  if (!IsGraphType(x.dtype())) {
    return x.is_weight() || between_integers ? CastTo(dtype, x.InGraphType()) : folded();
  }
  if (IsKnown(x) && dtype == DType::kBool) return Not(Not(x));
  if (IsKnown(x) && IsTracked(dtype)) {
    return Value::Known(x.graph(), dtype, x.shape(), ElementsOf(x));
  }
  if (between_integers && SizeOf(dtype) < SizeOf(x.dtype())) {
    // ONNX keeps the low bits. `cast` would saturate, but a sum over no axes wraps.
    return Value::Built(dtype, x.shape(), {x}, [&](const auto& in) {
      return sum(in[0], {.axes = std::vector<int64_t>(), .dtype = dtype});
    });
  }
  // A shape may be worked out by way of floats.
  if (const std::optional<Size> whole = x.whole(); whole && dtype == DType::kI64 && !x.fixed()) {
    return Value::Known(x.graph(), dtype, x.shape(), {*whole});
  }
  const Value result =
      x.number() || (x.fixed() && TrackedCount(x.shape()) && IsTracked(dtype))
          ? folded()
          : Value::Built(dtype, x.shape(), {x}, [&](const auto& in) { return cast(in[0], dtype); });
  if (x.dtype() == DType::kF32) return result.WithUnrounded(x);
  return x.fixed() ? result : result.WithWhole(x.whole());
}

Value Reshaped(const Value& x, const Sizes& shape) {
  if (shape == x.shape()) return x;
  if (IsKnown(x) && TrackedCount(shape)) {
    return Value::Known(x.graph(), x.dtype(), shape, ElementsOf(x));
  }
  return Moved({x}, shape, [&](const auto& in) { return reshape(in[0], DimsOf(shape)); })
      .WithWhole(x.whole());
}

Value Unsqueezed(const Value& x, int axis, int count) {
  Sizes shape = x.shape();
  shape.insert(shape.begin() + axis, count, 1);
  return Reshaped(x, shape);
}

Value Expanded(const Value& x, const Sizes& shape) {
  const Sizes both = Broadcast(x.shape(), shape);
  if (both == x.shape()) return x;
  if (const auto count = TrackedCount(both); count && IsKnown(x) && ElementsOf(x).size() == 1) {
    return Value::Known(x.graph(), x.dtype(), both, Sizes(*count, ElementsOf(x)[0]));
  }
  return Moved({x}, both, [&](const auto& in) { return expand(in[0], DimsOf(shape)); });
}

Value Transposed(const Value& x, const std::vector<int64_t>& perm) {
  if (Count(perm) != x.rank()) Refuse("perm ", ToString(perm), " does not suit rank ", x.rank());
  if (std::ranges::equal(perm, std::views::iota(0, x.rank()))) return x;
  Sizes shape;
  for (const int64_t axis : perm) shape.push_back(x.size(axis));
  return Moved({x}, shape, [&](const auto& in) { return transpose(in[0], perm); });
}

Value Swapped(const Value& x, int64_t first, int64_t second) {
  std::vector<int64_t> perm(x.rank());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[x.Axis(first)], perm[x.Axis(second)]);
  return Transposed(x, perm);
}

Value Sliced(const Value& x, int64_t axis, const Size& start, const Size& stop) {
  const Size begin = Clamped(start, x.size(axis));
  const Size end = Clamped(stop, x.size(axis));
  Sizes shape = x.shape();
  shape[x.Axis(axis)] = AtLeastZero(end - begin);
  if (shape == x.shape()) return x;
  if (const auto first = begin.number(), count = shape[0].number();
      IsKnown(x) && x.rank() == 1 && first && count) {
    const auto from = ElementsOf(x).begin() + *first;
    return Value::Known(x.graph(), x.dtype(), shape, {from, from + *count});
  }
  SliceOptions options{axis, begin == 0 ? 0 : start.dim()};
  if (end != x.size(axis)) options.stop = stop.dim();
  // The start is a source so that the result is not fixed if that depends on a named dim.
  return Moved({x, Integer(x.graph(), begin)}, shape,
               [&](const auto& in) { return slice(in[0], options); });
}

Value Joined(const Values& parts, int64_t axis) {
  const Value& first = parts.at(0);
  if (parts.size() == 1) return first;
  Sizes shape = first.shape();
  Size& length = shape[first.Axis(axis)] = 0;
  for (const Value& part : parts) length = length + part.size(axis);
  if (first.Axis(axis) == 0 && TrackedCount(shape) && std::ranges::all_of(parts, IsKnown)) {
    Sizes elements;
    for (const Value& part : parts) {
      std::ranges::copy(ElementsOf(part), std::back_inserter(elements));
    }
    return Value::Known(first.graph(), first.dtype(), shape, elements);
  }
  return Moved(parts, shape, [&](const auto& in) { return concat(in, axis); });
}

Value Gathered(const Value& table, const Value& ids, int64_t axis) {
  Sizes shape = table.shape();
  shape.insert(shape.erase(shape.begin() + table.Axis(axis)), ids.shape().begin(),
               ids.shape().end());
  if (!IsKnown(table) || table.rank() != 1 || !ids.fixed() || !TrackedCount(shape)) {
    return Moved({table, ids}, shape, [&](const auto& in) { return gather(in[0], in[1], {axis}); });
  }
  const Sizes& from = ElementsOf(table);
  Sizes elements;
  for (const int64_t id : ids.ToIntegers()) {
    if (id < -Count(from) || id >= Count(from)) {
      Refuse("id ", id, " is out of range for an axis of ", from.size());
    }
    elements.push_back(from[id < 0 ? id + Count(from) : id]);
  }
  return Value::Known(table.graph(), table.dtype(), shape, elements);
}

Value Reduced(Reduction how, const Value& x, const std::vector<int64_t>& axes, bool keepdims) {
  Sizes shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool reduced =
        std::ranges::any_of(axes, [&](int64_t named) { return x.Axis(named) == axis; });
    if (keepdims || !reduced) shape.push_back(reduced ? 1 : x.size(axis));
  }
  ReduceOptions options{axes, keepdims};
  if (!IsFloat(x.dtype())) options.dtype = x.dtype();
  if (how == Reduction::kMax) {
    return Moved({x}, shape, [&](const auto& in) { return MaxOrLowest(in[0], options); });
  }
  return Value::Computed(x.dtype(), shape, {x}, [&](const auto& in) {
    return (how == Reduction::kSum ? sum : mean)(in[0], options);
  });
}

Value Multiplied(const Value& a, const Value& b, bool transpose_a, bool transpose_b) {
  const auto batch = [](const Value& x) {
    return Sizes(x.shape().begin(), x.shape().end() - std::min(x.rank(), 2));
  };
  Sizes shape = Broadcast(batch(a), batch(b));
  if (a.rank() > 1) shape.push_back(a.size(transpose_a ? -1 : -2));
  if (b.rank() > 1) shape.push_back(b.size(transpose_b ? -2 : -1));
  const auto product = [&](std::optional<DType> dtype) -> Build {
    return [=](const auto& in) { return matmul(in[0], in[1], {transpose_a, transpose_b, dtype}); };
  };
  if (!IsHalf(a.dtype()) || a.has_unrounded() || b.has_unrounded()) {
    return Value::Computed(a.dtype(), shape, {a, b}, product({}));
  }
  // A product of halves is summed in f32 anyway, and only such operands suit a GPU's tensor cores.
  return Value::Built(a.dtype(), shape, {a, b}, product({}))
      .WithUnrounded(Value::Built(DType::kF32, shape, {a, b}, product(DType::kF32)));
}

}  // namespace plait::internal::onnx
