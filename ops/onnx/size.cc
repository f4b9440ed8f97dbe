#include "plait/ops/onnx/size.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "plait/graph/dims/formula.h"
#include "plait/ops/onnx/refusal.h"

namespace plait::internal::onnx {

Size::Size(int64_t number) { Add({}, number); }

Size Size::Named(const std::string& name) { return Of({InFormula(name), name}); }

Size Size::Of(Atom atom) {
  Size size;
  size.Add({std::move(atom)}, 1);
  return size;
}

void Size::Add(const Atoms& atoms, int64_t factor) {
  constexpr size_t kMostTerms = 32;
  constexpr size_t kLongestAtom = 2000;
  const auto too_long = [](const Atom& atom) { return atom.text.size() > kLongestAtom; };
  if (terms_.size() > kMostTerms || atoms.size() > kMostTerms ||
      std::ranges::any_of(atoms, too_long)) {
    Refuse("its arithmetic on shapes is too intricate");
  }
  int64_t& sum = terms_[atoms];
  if (__builtin_add_overflow(sum, factor, &sum)) Refuse("its arithmetic on shapes overflows");
  if (sum == 0) terms_.erase(atoms);
}

std::optional<int64_t> Size::number() const {
  if (terms_.empty()) return 0;
  if (terms_.size() > 1 || !terms_.begin()->first.empty()) return std::nullopt;
  return terms_.begin()->second;
}

Dim Size::dim() const {
  if (const std::optional<int64_t> value = number()) return *value;
  const Atoms& atoms = terms_.rbegin()->first;
  return !atoms[0].name.empty() && *this == Of(atoms[0]) ? atoms[0].name : "=" + Text();
}

std::string Size::Text() const {
  std::string text;
  for (const auto& [atoms, factor] : std::views::reverse(terms_)) {
    std::string product = factor == 1 && !atoms.empty() ? "" : absl::StrCat(factor);
    for (const Atom& atom : atoms) absl::StrAppend(&product, product.empty() ? "" : "*", atom.text);
    absl::StrAppend(&text, text.empty() || factor < 0 ? "" : "+", product);
  }
  return text.empty() ? "0" : text;
}

// max(x, 0) is at least x, and at most the positive terms of x.
bool Size::NeverNegative(int substitutions) const {
  if (std::ranges::all_of(terms_, [](const auto& term) { return term.second > 0; })) return true;
  return substitutions > 0 && std::ranges::any_of(terms_, [&](const auto& term) {
           const auto& [atoms, factor] = term;
           if (atoms.size() != 1 || atoms[0].clamped == nullptr) return false;
           Size bound = *atoms[0].clamped;
           if (factor < 0) {
             std::erase_if(bound.terms_, [](const auto& part) { return part.second < 0; });
           }
           return (*this + (bound - Of(atoms[0])) * factor).NeverNegative(substitutions - 1);
         });
}

Size operator+(Size a, const Size& b) {
  for (const auto& [atoms, factor] : b.terms_) a.Add(atoms, factor);
  return a;
}

Size operator*(const Size& a, const Size& b) {
  Size product;
  for (const auto& [left, x] : a.terms_) {
    for (const auto& [right, y] : b.terms_) {
      Size::Atoms atoms;
      std::merge(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(atoms));
      int64_t factor = 0;
      if (__builtin_mul_overflow(x, y, &factor)) Refuse("its arithmetic on shapes overflows");
      product.Add(atoms, factor);
    }
  }
  return product;
}

// Long division, by the term of the highest degree.
std::optional<Size> Size::ExactQuotient(const Size& divisor) const {
  const auto leading = [](const Size& x) {
    return *std::ranges::max_element(x.terms_, {},
                                     [](const auto& term) { return term.first.size(); });
  };
  const auto [by_atoms, by] = leading(divisor);
  Size quotient;
  Size rest = *this;
  for (size_t turn = 0; turn <= terms_.size() && rest != 0; ++turn) {
    const auto [atoms, factor] = leading(rest);
    if (by <= 0 || factor % by != 0 ||
        !std::includes(atoms.begin(), atoms.end(), by_atoms.begin(), by_atoms.end())) {
      return std::nullopt;
    }
    Atoms left;
    std::set_difference(atoms.begin(), atoms.end(), by_atoms.begin(), by_atoms.end(),
                        std::back_inserter(left));
    Size term;
    term.Add(left, factor / by);
    quotient = quotient + term;
    rest = rest - term * divisor;
  }
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

Size operator/(const Size& a, const Size& b) {
  if (b == 0) Refuse("it divides by 0");
  if ((0 - b).NeverNegative()) return (0 - a) / (0 - b);
  if (const auto x = a.number(), y = b.number(); x && y) return *x / *y;
  if (const std::optional<Size> exact = a.ExactQuotient(b)) return *exact;
  const auto floored = [&](const Size& x) {
    if (x == 0) return x;
    const auto grouped = [](const Size& y) {
      return y.terms_.size() == 1 && !IsFormula(y.dim().name) ? y.Text() : "(" + y.Text() + ")";
    };
    return Size::Of({absl::StrCat("(", grouped(x), "/", grouped(b), ")")});
  };
  return floored(AtLeastZero(a)) - floored(AtLeastZero(0 - a));
}

Size AtLeastZero(const Size& x) {
  if (const std::optional<int64_t> value = x.number()) return std::max<int64_t>(*value, 0);
  if (x.NeverNegative()) return x;
  if ((0 - x).NeverNegative()) return 0;
  return Size::Of({"max(" + x.Text() + ",0)", "", std::make_shared<const Size>(x)});
}

Size IsLess(const Size& a, const Size& b) {
  if (const auto x = a.number(), y = b.number(); x && y) return *x < *y ? 1 : 0;
  return 1 - AtLeastZero(1 - AtLeastZero(b - a));
}

Size Broadcast(const Size& a, const Size& b) {
  // As a set, the result does not depend on the order, nor grow when a size comes again.
  std::set<std::string> members;
  for (const Size* size : {&a, &b}) {
    const Size::Atoms atoms = size->number() ? Size::Atoms() : size->terms_.rbegin()->first;
    if (!atoms.empty() && !atoms[0].broadcast.empty() && *size == Size::Of(atoms[0])) {
      members.insert(atoms[0].broadcast.begin(), atoms[0].broadcast.end());
    } else {
      members.insert(size->Text());
    }
  }
  std::string most = "1";
  std::string least = "1";
  for (const std::string& member : members) {
    most = absl::StrCat("max(", most, ",", member, ")");
    least = absl::StrCat("min(", least, ",", member, ")");
  }
  return Size::Of({absl::StrCat("(", most, "*", least, ")"), "", nullptr, members});
}

std::vector<Dim> DimsOf(const Sizes& sizes) {
  std::vector<Dim> dims;
  for (const Size& size : sizes) dims.push_back(size.dim());
  return dims;
}

Size Product(const Sizes& sizes, int begin, int end) {
  Size product = 1;
  for (int axis = begin; axis < end; ++axis) product = product * sizes[axis];
  return product;
}

}  // namespace plait::internal::onnx
