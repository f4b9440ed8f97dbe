#include "plait/ops/onnx/fractions.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "plait/ops/onnx/support.h"

namespace plait::internal::onnx {
namespace {

using Fractions = std::vector<Fraction>;

template <class Test>
bool AllDenominators(const Fraction& x, const Test& test) {
  return std::ranges::all_of(x.denominator.ToSizes(), test);
}

// A float holds such a multiple of a size without rounding.
bool IsExact(const Fraction& x) {
  return AllDenominators(x, [](const DimExpr& parts) {
    const auto count = static_cast<uint64_t>(parts.number().value_or(0));
    return count <= 256 && std::has_single_bit(count);
  });
}

// A quotient of sizes is rounded, but stays on the same side of every whole number, even after one
// is added to it. A constant such as 1e-6 may be rounded away.
bool CanAdd(const Fraction& a, const Fraction& b) {
  const auto is_one = [](const DimExpr& parts) { return parts == 1; };
  const auto is_size = [](const DimExpr& parts) { return parts.number().value_or(0) <= 1 << 16; };
  return (IsExact(a) && IsExact(b)) ||
         (AllDenominators(a, is_one) && AllDenominators(b, is_size)) ||
         (AllDenominators(b, is_one) && AllDenominators(a, is_size));
}

std::optional<Fraction> Arithmetic(std::string_view op, const Fractions& in) {
  if (op == "Neg" && in.size() == 1) return Fraction{-in[0].numerator, in[0].denominator};
  if (in.size() != 2) return std::nullopt;
  const auto& [a, b] = in[0];
  const auto& [c, d] = in[1];
  if (op == "Add" && CanAdd(in[0], in[1])) return Fraction{a * d + c * b, b * d};
  if (op == "Sub" && CanAdd(in[0], in[1])) return Fraction{a * d - c * b, b * d};
  if (!IsExact(in[0]) || !IsExact(in[1])) return std::nullopt;
  if (op == "Mul") return Fraction{a * c, b * d};
  if (op == "Max") return Fraction{Maximum(a * d, c * b), b * d};
  if (op == "Min") return Fraction{Minimum(a * d, c * b), b * d};
  const auto is_divisor = [](const DimExpr& x) { return x != 0 && x.NeverNegative(); };
  if (op == "Div" && std::ranges::all_of(c.ToSizes(), is_divisor)) return Fraction{a * d, b * c};
  return std::nullopt;
}

std::optional<Fraction> Bounded(const NodeContext& n, const Fractions& in) {
  std::optional<Fraction> x = in[0];
  if (n.has(1)) x = Arithmetic("Max", {in[0], in[1]});
  return x && n.has(2) ? Arithmetic("Min", {*x, in.back()}) : x;
}

std::optional<Fraction> Moved(const NodeContext& n, const Fractions& in) {
  const auto moved = [&](const Value Fraction::* part) {
    Values inputs = n.given();
    for (int i = 0; i < Count(inputs); ++i) {
      if (IsFloat(inputs[i].dtype())) inputs[i] = in[i].*part;
    }
    return RuleFor(n.node.op)->translate(n.With(inputs))[0];
  };
  return Fraction{moved(&Fraction::numerator), moved(&Fraction::denominator)};
}

// Rounding and comparing give the exact result, and not one from approximate floats.
std::optional<Value> ExactResult(const NodeContext& n, const Fractions& in) {
  const std::string& op = n.node.op;
  const auto& [a, b] = in[0];
  if (op == "Floor") return CastTo(n[0].dtype(), FloorQuotient(a, b));
  if (op == "Ceil") return CastTo(n[0].dtype(), -FloorQuotient(-a, b));
  const bool compares = op == "Equal" || op.starts_with("Less") || op.starts_with("Greater");
  if (!compares || in.size() != 2 || !CanAdd(in[0], in[1])) return std::nullopt;
  return RuleFor(op)->translate(n.With({a * in[1].denominator, in[1].numerator * b}))[0];
}

// It is empty unless some input is a float that follows from named dims, and all have fractions.
Fractions FractionsOfInputs(const NodeContext& n) {
  const Values inputs = n.given();
  const auto is_followed = [](const Value& x) { return x.fraction() != nullptr; };
  if (std::ranges::none_of(inputs, is_followed)) return {};
  Fractions all;
  for (const Value& x : inputs) {
    const std::optional<Fraction> fraction = FractionOf(x);
    if (!fraction) return {};
    all.push_back(*fraction);
  }
  return all;
}

}  // namespace

std::optional<Fraction> FractionOf(const Value& x) {
  if (x.fraction() != nullptr) return *x.fraction();
  if (!TrackedCount(x.shape()) || !(x.elements() || x.fixed())) return std::nullopt;
  const auto known = [&](const DimExprs& elements) {
    return Value::Known(x.graph(), DType::kI64, x.shape(), elements);
  };
  if (!IsFloat(x.dtype())) {
    return Fraction{known(x.ToSizes()), Expanded(Integer(x.graph(), 1), x.shape())};
  }
  DimExprs numerators;
  DimExprs denominators;
  for (double number : Must(x.Evaluate().Values<double>())) {
    int64_t parts = 1;
    for (; number != std::trunc(number) && parts < int64_t{1} << 36; parts *= 2) number *= 2;
    if (number != std::trunc(number) || std::abs(number) > 0x1p48) return std::nullopt;
    numerators.emplace_back(static_cast<int64_t>(number));
    denominators.emplace_back(parts);
  }
  return Fraction{known(numerators), known(denominators)};
}

Values WithFractions(const NodeContext& n,
                     const std::function<Values(const NodeContext&)>& translate) {
  const Fractions in = FractionsOfInputs(n);
  if (in.empty()) return translate(n);
  std::optional<Fraction> fraction;
  try {
    if (const std::optional<Value> exact = ExactResult(n, in)) return {*exact};
    fraction = OnlyMoves(n.node.op)  ? Moved(n, in)
               : n.node.op == "Clip" ? Bounded(n, in)
                                     : Arithmetic(n.node.op, in);
  } catch (const Refusal&) {
    fraction.reset();  // It grew too large to follow, or the rule will refuse the node.
  }
  Values results = translate(n);
  if (fraction && fraction->numerator.elements() && fraction->denominator.elements()) {
    results[0] = results[0].WithFraction(*fraction);
  }
  return results;
}

}  // namespace plait::internal::onnx
