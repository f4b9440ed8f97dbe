// Sizes as users and graph files write them.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace plait {

using DimSizes = std::map<std::string, int64_t, std::less<>>;

// A size: a number, a name that stands for one size throughout a run, or a formula of such names,
// such as "=batch*seq". docs/graph-file.md has the grammar of formulas.
struct Dim {
  // NOLINTBEGIN(google-explicit-constructor): a shape reads {"batch", 64}.
  Dim(std::integral auto number) : size(number) {}
  Dim(const char* dim_name) : name(dim_name) {}
  Dim(std::string dim_name) : name(std::move(dim_name)) {}
  // NOLINTEND(google-explicit-constructor)
  Dim() = default;

  bool named() const { return !name.empty(); }
  // Returns the size, unless it depends on a name that `sizes` lacks or has no value.
  std::optional<int64_t> Evaluate(const DimSizes& sizes) const;
  bool operator==(const Dim&) const = default;

  // Each result is in its simplest form, which may be a number or a name. Division truncates.
  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator/(const Dim& a, const Dim& b);

  int64_t size = 0;
  std::string name;  // The name or the formula. It is empty for a number.
};

}  // namespace plait
