#include "plait/graph/dims/dim_expr.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

#include <absl/strings/str_join.h>

namespace plait {
namespace internal {

// Atoms are compared by their text, which determines the rest.
struct DimExpr::Atom {
  enum class Kind : uint8_t { kName, kClamp, kQuotient, kBroadcast };

  bool operator==(const Atom& other) const { return text == other.text; }
  auto operator<=>(const Atom& other) const { return text <=> other.text; }

  Kind kind;
  std::string text;
  DimExprs operands;
  std::string name;
};

struct DimExpr::Sum {
  using Product = std::vector<Atom>;  // The atoms are sorted.

  // Adds x * y * product. The limits bound the time that any operation takes.
  void Add(const Product& product, int64_t x, int64_t y = 1) {
    constexpr size_t kMostTerms = 32;
    constexpr size_t kLongestAtom = 2000;
    const auto too_long = [](const Atom& atom) {
      return atom.kind != Atom::Kind::kName && atom.text.size() > kLongestAtom;
    };
    if (!status.ok()) return;
    int64_t& factor = terms[product];
    if (__builtin_mul_overflow(x, y, &x) || __builtin_add_overflow(factor, x, &factor) ||
        factor == std::numeric_limits<int64_t>::min()) {
      status = PastLimit("it overflows");
    } else if (factor == 0) {
      terms.erase(product);
    } else if (std::max(terms.size(), product.size()) > kMostTerms ||
               std::ranges::any_of(product, too_long)) {
      status = PastLimit("it is too intricate");
    }
  }

  void Add(const Sum& other, int64_t times) {
    status.Update(other.status);
    for (const auto& [product, factor] : other.terms) Add(product, factor, times);
  }

  std::map<Product, int64_t> terms;  // No factor is 0.
  absl::Status status;
};

namespace {

DimExpr Overflow() { return DimExpr::Invalid(BadInput("it overflows")); }

}  // namespace

DimExpr::DimExpr(Atom atom) {
  Sum sum;
  sum.Add({std::move(atom)}, 1);
  *this = DimExpr(std::move(sum));
}

DimExpr::DimExpr(Sum sum) {
  if (!sum.status.ok()) sum.terms.clear();
  if (!sum.status.ok() || (!sum.terms.empty() && !sum.terms.rbegin()->first.empty())) {
    sum_ = std::make_shared<const Sum>(std::move(sum));
  } else if (!sum.terms.empty()) {
    number_ = sum.terms.begin()->second;
  }
}

DimExpr DimExpr::Named(const std::string& name) {
  return DimExpr(Atom{Atom::Kind::kName, InFormula(name), {}, name});
}

DimExpr DimExpr::Invalid(absl::Status why) { return DimExpr(Sum{.status = std::move(why)}); }

absl::Status DimExpr::status() const { return sum_ ? sum_->status : absl::OkStatus(); }

DimExpr::Sum DimExpr::AsSum() const {
  if (sum_) return *sum_;
  Sum sum;
  sum.Add(Sum::Product(), number_);
  return sum;
}

const DimExpr::Atom* DimExpr::SoleAtom() const {
  const bool sole = sum_ && sum_->terms.size() == 1 && sum_->terms.begin()->first.size() == 1;
  return sole ? sum_->terms.begin()->first.data() : nullptr;
}

Dim DimExpr::dim() const {
  if (!sum_) return number_;
  const Atom* atom = SoleAtom();
  const bool is_name = atom != nullptr && atom->kind == Atom::Kind::kName &&
                       sum_->terms.begin()->second == 1 && !IsFormula(atom->name);
  return is_name ? atom->name : "=" + ToString();
}

std::string DimExpr::ToString() const {
  if (!sum_) return absl::StrCat(number_);
  std::string text;
  for (const auto& [product, factor] : std::views::reverse(sum_->terms)) {
    std::string term =
        std::abs(factor) == 1 && !product.empty() ? "" : absl::StrCat(std::abs(factor));
    for (const Atom& atom : product) absl::StrAppend(&term, term.empty() ? "" : "*", atom.text);
    if (factor < 0 || !text.empty()) text += factor < 0 ? '-' : '+';
    text += term;
  }
  return text.empty() ? "?" : text;
}

DimExpr DimExpr::Substitute(Lookup lookup) const {
  if (!sum_ || !status().ok()) return *this;
  const auto value_of = [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::kName) return lookup(atom.name);
    DimExpr value = atom.operands[0].Substitute(lookup);
    if (atom.kind == Atom::Kind::kClamp) return Larger(value, 0);
    for (const DimExpr& operand : std::span(atom.operands).subspan(1)) {
      const DimExpr next = operand.Substitute(lookup);
      value = atom.kind == Atom::Kind::kQuotient ? value / next : Broadcast(value, next);
    }
    return value;
  };
  DimExpr total;
  for (const auto& [product, factor] : sum_->terms) {
    DimExpr term = factor;
    for (const Atom& atom : product) term = term * value_of(atom);
    total = total + term;
  }
  return total;
}

DimExpr DimExpr::Substitute(const DimSizes& sizes) const {
  return Substitute([&](const std::string& name) {
    const auto size = sizes.find(name);
    return size == sizes.end() ? Named(name) : size->second;
  });
}

std::optional<DimExpr> DimExpr::Clamped() const {
  const Atom* atom = SoleAtom();
  if (atom == nullptr || atom->kind != Atom::Kind::kClamp) return std::nullopt;
  return atom->operands[0];
}

// max(x, 0) is at least x, and at most the positive terms of x. d * (x / d) is at most x, and at
// least x - d + 1.
bool DimExpr::NeverNegative(int substitutions) const {
  if (!sum_ || !status().ok()) return !sum_ && number_ >= 0;
  const auto is_positive = [](const auto& term) { return term.second > 0; };
  if (std::ranges::all_of(sum_->terms, is_positive)) return true;
  // Each substitution multiplies the time by the number of terms, so a long sum gets only one.
  constexpr size_t kFewTerms = 8;
  if (sum_->terms.size() > kFewTerms) substitutions = std::min(substitutions, 1);
  return substitutions > 0 && std::ranges::any_of(sum_->terms, [&](const auto& term) {
           const auto& [product, factor] = term;
           if (product.size() != 1 || product[0].operands.empty()) return false;
           const Atom& atom = product[0];
           const DimExpr rest = *this - DimExpr(Sum{{term}});
           if (atom.kind == Atom::Kind::kQuotient && !atom.operands[1].sum_) {
             // A whole number is not negative if d times it is above -d.
             const DimExpr& d = atom.operands[1];
             const DimExpr bound = atom.operands[0] - (factor > 0 ? d - 1 : 0);
             return (d * rest + factor * bound + d - 1).NeverNegative(substitutions - 1);
           }
           if (atom.kind != Atom::Kind::kClamp) return false;
           Sum bound = atom.operands[0].AsSum();
           if (factor < 0) std::erase_if(bound.terms, std::not_fn(is_positive));
           return (rest + factor * DimExpr(std::move(bound))).NeverNegative(substitutions - 1);
         });
}

bool operator==(const DimExpr& a, const DimExpr& b) {
  if (!a.sum_ || !b.sum_) return !a.sum_ && !b.sum_ && a.number_ == b.number_;
  return a.sum_->status.ok() && (a.sum_ == b.sum_ || a.sum_->terms == b.sum_->terms);
}

DimExpr operator+(const DimExpr& a, const DimExpr& b) {
  if (int64_t total = 0; !a.sum_ && !b.sum_) {
    return __builtin_add_overflow(a.number_, b.number_, &total) ? Overflow() : total;
  }
  DimExpr::Sum sum = a.AsSum();
  sum.Add(b.AsSum(), 1);
  return DimExpr(std::move(sum));
}

DimExpr operator-(const DimExpr& a, const DimExpr& b) {
  if (int64_t rest = 0; !a.sum_ && !b.sum_) {
    return __builtin_sub_overflow(a.number_, b.number_, &rest) ? Overflow() : rest;
  }
  DimExpr::Sum sum = a.AsSum();
  sum.Add(b.AsSum(), -1);
  return DimExpr(std::move(sum));
}

DimExpr operator*(const DimExpr& a, const DimExpr& b) {
  if (int64_t product = 0; !a.sum_ && !b.sum_) {
    return __builtin_mul_overflow(a.number_, b.number_, &product) ? Overflow() : product;
  }
  const DimExpr::Sum left = a.AsSum();
  const DimExpr::Sum right = b.AsSum();
  DimExpr::Sum sum{.status = left.status.ok() ? right.status : left.status};
  for (const auto& [some, x] : left.terms) {
    for (const auto& [others, y] : right.terms) {
      DimExpr::Sum::Product all;
      std::merge(some.begin(), some.end(), others.begin(), others.end(), std::back_inserter(all));
      sum.Add(all, x, y);
    }
  }
  return DimExpr(std::move(sum));
}

// This is long division, by the term of the highest degree.
std::optional<DimExpr> DimExpr::ExactQuotient(const DimExpr& divisor) const {
  const auto leading = [](const DimExpr& x) {
    const Sum sum = x.AsSum();
    return *std::ranges::max_element(sum.terms, {},
                                     [](const auto& term) { return term.first.size(); });
  };
  const auto [by_atoms, by] = leading(divisor);
  DimExpr quotient;
  DimExpr rest = *this;
  for (size_t turns = AsSum().terms.size() + 1; turns > 0 && rest != 0; --turns) {
    if (!rest.status().ok()) break;
    const auto [atoms, factor] = leading(rest);
    if (by <= 0 || factor % by != 0 ||
        !std::includes(atoms.begin(), atoms.end(), by_atoms.begin(), by_atoms.end())) {
      break;
    }
    Sum::Product left;
    std::set_difference(atoms.begin(), atoms.end(), by_atoms.begin(), by_atoms.end(),
                        std::back_inserter(left));
    const DimExpr term(Sum{{{left, factor / by}}});
    quotient = quotient + term;
    rest = rest - term * divisor;
  }
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

DimExpr operator/(const DimExpr& a, const DimExpr& b) {
  if (!a.status().ok() || !b.status().ok()) return a + b;
  if (!b.sum_ && b.number_ <= 0) return DimExpr::Invalid(BadInput("it divides by ", b));
  if (!a.sum_ && !b.sum_) return a.number_ / b.number_;
  if (const std::optional<DimExpr> exact = a.ExactQuotient(b)) return *exact;
  if (!a.NeverNegative()) return Larger(a, 0) / b - Larger(0 - a, 0) / b;
  if ((b - a - 1).NeverNegative()) return 0;
  if (!b.sum_) {
    // Multiples of the divisor come out of the quotient, and may then cancel.
    DimExpr::Sum multiples = a.AsSum();
    std::erase_if(multiples.terms, [&](const auto& term) {
      return term.first.empty() || term.second % b.number_ != 0;
    });
    const DimExpr whole(std::move(multiples));
    if (whole != 0 && (a - whole).NeverNegative()) return whole / b + (a - whole) / b;
  }
  const auto grouped = [](const DimExpr& x) {
    return IsFormula(x.dim()) ? absl::StrCat("(", x, ")") : x.ToString();
  };
  return DimExpr(DimExpr::Atom{
      DimExpr::Atom::Kind::kQuotient, absl::StrCat("(", grouped(a), "/", grouped(b), ")"), {a, b}});
}

DimExpr Larger(const DimExpr& a, const DimExpr& b) {
  if (!a.sum_ && !b.sum_) return std::max(a.number_, b.number_);
  DimExpr excess = a - b;
  if (!excess.status().ok()) return excess;
  if (excess.NeverNegative()) return a;
  if ((b - a).NeverNegative()) return b;
  return b + DimExpr(DimExpr::Atom{
                 DimExpr::Atom::Kind::kClamp, absl::StrCat("max(", excess, ",0)"), {excess}});
}

DimExpr Smaller(const DimExpr& a, const DimExpr& b) {
  if (!a.sum_ && !b.sum_) return std::min(a.number_, b.number_);
  return a.sum_ ? a - Larger(a - b, 0) : Smaller(b, a);
}

DimExpr Broadcast(const DimExpr& a, const DimExpr& b) {
  using Kind = DimExpr::Atom::Kind;
  if (!a.sum_ && !b.sum_) return std::min(a.number_, b.number_) > 0 ? Larger(a, b) : 0;
  if (!a.status().ok() || !b.status().ok()) return a + b;
  // The operands form a set, so the result does not depend on their order or grow with repeats.
  std::map<std::string, DimExpr> members;
  DimExpr number = 1;
  for (const DimExpr& size : {a, b}) {
    const DimExpr::Atom* atom = size.SoleAtom();
    const bool nested =
        atom != nullptr && atom->kind == Kind::kBroadcast && size.sum_->terms.begin()->second == 1;
    for (const DimExpr& member : nested ? atom->operands : DimExprs{size}) {
      if (member.sum_) {
        members.emplace(member.ToString(), member);
      } else {
        number = Broadcast(number, member);
      }
    }
  }
  if (number == 0) return 0;
  if (number != 1) members.emplace("", number);
  DimExprs operands;
  std::ranges::copy(std::views::values(members), std::back_inserter(operands));
  if (operands.size() == 1) return Larger(operands[0], 0);
  return DimExpr(DimExpr::Atom{
      Kind::kBroadcast, absl::StrCat("broadcast(", absl::StrJoin(operands, ","), ")"), operands});
}

DimExpr IsLess(const DimExpr& a, const DimExpr& b) {
  if (const auto x = a.number(), y = b.number(); x && y) return *x < *y ? 1 : 0;
  return 1 - Larger(1 - Larger(b - a, 0), 0);
}

DimExpr SliceBound(const DimExpr& index, const DimExpr& length) {
  constexpr int64_t kLongestAxis = int64_t{1} << 48;  // Exporters write the largest i64.
  if (index.number().value_or(0) > kLongestAxis) return length;
  if (index.number().value_or(0) < -kLongestAxis) return 0;
  const DimExpr negative = IsLess(index, 0);
  return negative * Larger(index + length, 0) + (1 - negative) * Smaller(index, length);
}

DimExprs ExprsOf(std::span<const Dim> dims) {
  DimExprs sizes(dims.size());
  std::ranges::transform(dims, sizes.begin(), [](const Dim& dim) { return DimExpr::Of(dim); });
  return sizes;
}

std::vector<Dim> DimsOf(std::span<const DimExpr> sizes) {
  std::vector<Dim> dims(sizes.size());
  std::ranges::transform(sizes, dims.begin(), &DimExpr::dim);
  return dims;
}

std::optional<std::vector<int64_t>> NumbersOf(std::span<const DimExpr> sizes) {
  std::vector<int64_t> numbers;
  numbers.reserve(sizes.size());
  for (const DimExpr& size : sizes) {
    const std::optional<int64_t> number = size.number();
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

}  // namespace internal

internal::DimExpr ElementCount(std::span<const internal::DimExpr> shape) {
  return std::accumulate(shape.begin(), shape.end(), internal::DimExpr(1), std::multiplies());
}

std::string ToString(std::span<const internal::DimExpr> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace plait
