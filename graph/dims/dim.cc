#include "plait/graph/dims/dim.h"

#include "plait/graph/dims/dim_expr.h"

namespace plait {
namespace {

// A result that has no value, such as 4 / 0, stays a formula, so that `Compile` can report it.
Dim Combine(const Dim& a, std::string_view sign, const Dim& b) {
  using internal::DimExpr;
  const auto text = [](const Dim& dim) {
    return internal::IsFormula(dim) ? dim.name.substr(1) : DimExpr::Of(dim).ToString();
  };
  const Dim formula = absl::StrCat("=(", text(a), ")", sign, "(", text(b), ")");
  const DimExpr simplified = DimExpr::Of(formula);
  return simplified.status().ok() ? simplified.dim() : formula;
}

}  // namespace

std::optional<int64_t> Dim::Evaluate(const DimSizes& sizes) const {
  const auto lookup = [&](const std::string& one) {
    return internal::DimExpr::Named(one).Substitute(sizes);
  };
  return (sizes.contains(name) ? lookup(name) : internal::DimExpr::Of(*this, lookup)).number();
}

Dim operator+(const Dim& a, const Dim& b) { return Combine(a, "+", b); }
Dim operator-(const Dim& a, const Dim& b) { return Combine(a, "-", b); }
Dim operator*(const Dim& a, const Dim& b) { return Combine(a, "*", b); }
Dim operator/(const Dim& a, const Dim& b) { return Combine(a, "/", b); }

}  // namespace plait
