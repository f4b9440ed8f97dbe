// Arithmetic on sizes that depend on named dims.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/graph/dims/dim.h"
#include "plait/runtime/base/status.h"

namespace plait {
namespace internal {

inline bool IsFormula(const Dim& dim) { return dim.name.starts_with('='); }

// Returns every name that a dim is written with, even one that cancels out.
std::set<std::string> NamesIn(const Dim& dim);

// An integer expression in named dims. It is held as a polynomial in atoms that are never negative:
// names, quotients, broadcasts and max(x, 0). Equal polynomials have one form, so the arithmetic of
// exported models cancels out. A plain number allocates nothing.
//
// Arithmetic never fails. As with NaN, a result that has no value carries that fact into every
// later result and equals nothing, and `status` gives the reason.
class DimExpr {
 public:
  // Gives the expression that stands for a name.
  using Lookup = absl::FunctionRef<DimExpr(const std::string&)>;

  DimExpr(int64_t number = 0) : number_(number) {}  // NOLINT(google-explicit-constructor)
  static DimExpr Named(const std::string& name);
  static DimExpr Invalid(absl::Status why);
  // Reads a dim, and looks up every name in it. If those all give numbers, a formula is evaluated
  // just as it is written.
  static DimExpr Of(const Dim& dim, Lookup lookup = Named);

  // The code is kResourceExhausted if the expression has a value but grew too large to follow.
  absl::Status status() const;
  std::optional<int64_t> number() const { return sum_ ? std::nullopt : std::optional(number_); }
  // `Of` reads this back as an equal expression.
  Dim dim() const;
  // The formula without its "=", or "?" if there is no value.
  std::string ToString() const;

  DimExpr Substitute(Lookup lookup) const;
  // Names that have no size stay as they are.
  DimExpr Substitute(const DimSizes& sizes) const;
  std::set<std::string> Names() const { return NamesIn(dim()); }

  // Returns true only if that can be proved.
  bool NeverNegative() const { return NeverNegative(3); }
  // Returns x if this expression is a multiple of max(x, 0).
  std::optional<DimExpr> Clamped() const;

  // Expressions whose forms differ may still have the same value at some sizes, or at all.
  friend bool operator==(const DimExpr& a, const DimExpr& b);

  friend DimExpr operator+(const DimExpr& a, const DimExpr& b);
  friend DimExpr operator-(const DimExpr& a, const DimExpr& b);
  friend DimExpr operator*(const DimExpr& a, const DimExpr& b);
  // It truncates, and needs a positive divisor.
  friend DimExpr operator/(const DimExpr& a, const DimExpr& b);
  friend DimExpr Larger(const DimExpr& a, const DimExpr& b);
  friend DimExpr Smaller(const DimExpr& a, const DimExpr& b);
  // Returns the size that two sizes broadcast to: the larger one, except that 0 wins.
  friend DimExpr Broadcast(const DimExpr& a, const DimExpr& b);

  template <class Sink>
  friend void AbslStringify(Sink& sink, const DimExpr& size) {
    sink.Append(size.ToString());
  }

 private:
  struct Atom;
  struct Sum;

  explicit DimExpr(Atom atom);
  explicit DimExpr(Sum sum);
  Sum AsSum() const;
  const Atom* SoleAtom() const;  // It is null unless the expression is a multiple of one atom.
  bool NeverNegative(int substitutions) const;
  std::optional<DimExpr> ExactQuotient(const DimExpr& divisor) const;

  int64_t number_ = 0;
  std::shared_ptr<const Sum> sum_;  // It is null for a number.
};

using DimExprs = std::vector<DimExpr>;

// Returns 1 if a < b, and 0 otherwise.
DimExpr IsLess(const DimExpr& a, const DimExpr& b);

// Returns the position on an axis that Python gives the bound of a slice.
DimExpr SliceBound(const DimExpr& index, const DimExpr& length);

// Returns a name as a formula spells it.
std::string InFormula(const std::string& name);

DimExprs ExprsOf(std::span<const Dim> dims);
std::vector<Dim> DimsOf(std::span<const DimExpr> sizes);
// It has a value if all the sizes are numbers.
std::optional<std::vector<int64_t>> NumbersOf(std::span<const DimExpr> sizes);

}  // namespace internal

internal::DimExpr ElementCount(std::span<const internal::DimExpr> shape);

// "[batch, 64]".
std::string ToString(std::span<const internal::DimExpr> shape);

}  // namespace plait
