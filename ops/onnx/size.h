// Integers that depend on named dims.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "plait/graph/ir/graph.h"

namespace plait::internal::onnx {

// A polynomial in atoms that are never negative: names, quotients, broadcasts and max(x, 0). Its
// form is canonical enough that the arithmetic of exporters cancels out.
class Size {
 public:
  Size(int64_t number = 0);  // NOLINT(google-explicit-constructor)
  static Size Named(const std::string& name);

  std::optional<int64_t> number() const;
  Dim dim() const;
  bool NeverNegative() const { return NeverNegative(3); }

  bool operator==(const Size&) const = default;
  friend Size operator+(Size a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }
  friend Size operator/(const Size& a, const Size& b);  // Towards zero.

  friend Size AtLeastZero(const Size& x);
  friend Size Larger(const Size& a, const Size& b) { return b + AtLeastZero(a - b); }
  friend Size Smaller(const Size& a, const Size& b) { return a - AtLeastZero(a - b); }
  friend Size IsLess(const Size& a, const Size& b);  // 1 or 0.
  // What two sizes broadcast to: the larger, except that 0 wins over 1.
  friend Size Broadcast(const Size& a, const Size& b);

 private:
  struct Atom {
    bool operator==(const Atom& other) const { return text == other.text; }
    auto operator<=>(const Atom& other) const { return text <=> other.text; }

    std::string text;
    std::string name;
    std::shared_ptr<const Size> clamped;  // The x of max(x, 0).
    std::set<std::string> broadcast;      // The texts of the sizes that broadcast to this one.
  };
  using Atoms = std::vector<Atom>;  // Sorted.

  static Size Of(Atom atom);
  void Add(const Atoms& atoms, int64_t factor);
  bool NeverNegative(int substitutions) const;
  std::optional<Size> ExactQuotient(const Size& divisor) const;
  std::string Text() const;

  std::map<Atoms, int64_t> terms_;  // No factor is 0.
};

using Sizes = std::vector<Size>;

std::vector<Dim> DimsOf(const Sizes& sizes);
Size Product(const Sizes& sizes, int begin, int end);

}  // namespace plait::internal::onnx
