// Dims that are formulas of other dims, such as "=batch*seq". docs/graph-file.md has the grammar.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace plait::internal {

inline bool IsFormula(std::string_view dim) { return dim.starts_with('='); }

// A dim's name as a formula spells it.
std::string InFormula(const std::string& name);

// Asks for the size of every name, even after a division by zero.
absl::StatusOr<int64_t> EvaluateFormula(
    std::string_view formula,
    absl::FunctionRef<absl::StatusOr<int64_t>(const std::string&)> size_of);

}  // namespace plait::internal
