#include "plait/ops/onnx/operations.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/shape/shape.h"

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

// `fold` of the inputs' elements if those are known, and otherwise the node that `build` adds.
Value Pointwise(const Values& in, DType dtype, Size (*fold)(const Sizes&),
                Var (*build)(const Values&)) {
  Sizes shape;
  for (const Value& x : in) shape = Broadcast(shape, x.shape());
  const int64_t count = TrackedCount(shape).value_or(-1);
  const auto lines_up = [&](const Value& x) {
    return count >= 0 && IsKnown(x) && (Count(ElementsOf(x)) == 1 || Count(ElementsOf(x)) == count);
  };
  if (!std::ranges::all_of(in, lines_up)) return Value::Computed(build(in), dtype, shape, in);
  Sizes elements;
  for (int64_t i = 0; i < count; ++i) {
    Sizes operands;
    for (const Value& x : in) operands.push_back(ElementsOf(x)[i % Count(ElementsOf(x))]);
    elements.push_back(fold(operands));
  }
  return Value::Known(in[0].graph(), dtype, shape, elements);
}

// Where Python would put an index of a slice.
Size Clamped(const Size& index, const Size& length) {
  constexpr int64_t kEndless = int64_t{1} << 48;  // Exporters write the largest i64.
  if (index.number().value_or(0) > kEndless) return length;
  if (index.number().value_or(0) < -kEndless) return 0;
  const Size negative = IsLess(index, 0);
  return negative * AtLeastZero(index + length) + (1 - negative) * Smaller(index, length);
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
      size = Larger(size, other);
    }
  }
  return shape;
}

Value Integer(Graph& graph, const Size& size) {
  return Value::Known(graph, DType::kI64, {}, {size});
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_BINARY(name, result, function, folded)                       \
  Value name(const Value& a, const Value& b) {                             \
    return Pointwise(                                                      \
        {a, b}, result, [](const Sizes& x) { return folded; },             \
        [](const Values& x) { return function(x[0].var(), x[1].var()); }); \
  }
PLAIT_BINARY(operator+, a.dtype(), add, x[0] + x[1])
PLAIT_BINARY(operator-, a.dtype(), sub, x[0] - x[1])
PLAIT_BINARY(operator*, a.dtype(), mul, x[0] * x[1])
PLAIT_BINARY(operator/, a.dtype(), div, x[0] / x[1])
PLAIT_BINARY(Maximum, a.dtype(), maximum, Larger(x[0], x[1]))
PLAIT_BINARY(Minimum, a.dtype(), minimum, Smaller(x[0], x[1]))
PLAIT_BINARY(Less, DType::kBool, less, IsLess(x[0], x[1]))
PLAIT_BINARY(Equal, DType::kBool, equal, 1 - Differ(x[0], x[1]))
#undef PLAIT_BINARY
// NOLINTEND(bugprone-macro-parentheses)

Value operator-(const Value& x) { return IsKnown(x) ? x.Scalar(0) - x : Unary(neg, x); }

Value Not(const Value& x) {
  return IsKnown(x) ? Equal(x, x.Scalar(0))
                    : Value::Computed(logical_not(x.var()), DType::kBool, x.shape(), {x});
}

Value Where(const Value& condition, const Value& a, const Value& b) {
  return Pointwise(
      {condition, a, b}, a.dtype(), [](const Sizes& x) { return x[0] * x[1] + (1 - x[0]) * x[2]; },
      [](const Values& x) { return where(x[0].var(), x[1].var(), x[2].var()); });
}

Value Unary(Var (*function)(Arg), const Value& x) {
  return Value::Computed(function(x.var()), x.dtype(), x.shape(), {x});
}

Value CastTo(DType dtype, const Value& x) {
  if (dtype == x.dtype()) return x;
  if (!IsGraphType(dtype)) Refuse("it computes in ", dtype, ", which Plait does not");
  if (IsKnown(x) && dtype == DType::kBool) return Not(Not(x));
  if (IsKnown(x) && IsTracked(dtype)) {
    return Value::Known(x.graph(), dtype, x.shape(), ElementsOf(x));
  }
  // A shape may be worked out by way of floats.
  if (x.number() ||
      (x.fixed() && TrackedCount(x.shape()) && (IsTracked(dtype) || !IsGraphType(x.dtype())))) {
    return Value::Stored(x.graph(), "", Must(Cast(x.Evaluate(), dtype)), false);
  }
  return Value::Computed(cast(x.var(), dtype), dtype, x.shape(), {x});
}

Value Reshaped(const Value& x, const Sizes& shape) {
  if (shape == x.shape()) return x;
  if (IsKnown(x) && TrackedCount(shape)) {
    return Value::Known(x.graph(), x.dtype(), shape, ElementsOf(x));
  }
  return Value::Computed(reshape(x.var(), DimsOf(shape)), x.dtype(), shape, {x});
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
  return Value::Computed(expand(x.var(), DimsOf(shape)), x.dtype(), both, {x});
}

Value Transposed(const Value& x, const std::vector<int64_t>& perm) {
  if (Count(perm) != x.rank()) Refuse("perm ", ToString(perm), " does not suit rank ", x.rank());
  if (std::ranges::equal(perm, std::views::iota(0, x.rank()))) return x;
  Sizes shape;
  for (const int64_t axis : perm) shape.push_back(x.size(axis));
  return Value::Computed(transpose(x.var(), perm), x.dtype(), shape, {x});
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
  return Value::Computed(slice(x.var(), options), x.dtype(), shape, {x, Integer(x.graph(), begin)});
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
  std::vector<Var> vars;
  for (const Value& part : parts) vars.push_back(part.var());
  return Value::Computed(concat(vars, axis), first.dtype(), shape, parts);
}

Value Gathered(const Value& table, const Value& ids, int64_t axis) {
  Sizes shape = table.shape();
  shape.insert(shape.erase(shape.begin() + table.Axis(axis)), ids.shape().begin(),
               ids.shape().end());
  if (!IsKnown(table) || table.rank() != 1 || !ids.fixed() || !TrackedCount(shape)) {
    return Value::Computed(gather(table.var(), ids.var(), {axis}), table.dtype(), shape,
                           {table, ids});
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
  const auto function = how == Reduction::kSum ? sum : how == Reduction::kMean ? mean : max;
  return Value::Computed(function(x.var(), options), x.dtype(), shape, {x});
}

Value Multiplied(const Value& a, const Value& b, bool transpose_a, bool transpose_b) {
  const auto batch = [](const Value& x) {
    return Sizes(x.shape().begin(), x.shape().end() - std::min(x.rank(), 2));
  };
  Sizes shape = Broadcast(batch(a), batch(b));
  if (a.rank() > 1) shape.push_back(a.size(transpose_a ? -1 : -2));
  if (b.rank() > 1) shape.push_back(b.size(transpose_b ? -2 : -1));
  return Value::Computed(matmul(a.var(), b.var(), {transpose_a, transpose_b}), a.dtype(), shape,
                         {a, b});
}

}  // namespace plait::internal::onnx
