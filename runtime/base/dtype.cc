#include "plait/runtime/base/dtype.h"

#include <array>
#include <span>

#include "plait/runtime/base/status.h"

namespace plait {
namespace {

// Both tables are in the order of the enum.
constexpr std::array<std::string_view, 13> kNames = {
    "f32", "f16", "bf16", "i64", "i32", "u8", "bool", "f64", "i8", "i16", "u16", "u32", "u64"};
constexpr std::array<int64_t, 13> kSizes = {4, 2, 2, 8, 4, 1, 1, 8, 1, 2, 2, 4, 8};

}  // namespace

int64_t SizeOf(DType dtype) { return kSizes[static_cast<size_t>(dtype)]; }

std::string_view Name(DType dtype) { return kNames[static_cast<size_t>(dtype)]; }

absl::StatusOr<DType> ParseDType(std::string_view name) {
  const auto graph_types = std::span(kNames).first(static_cast<size_t>(DType::kBool) + 1);
  for (size_t i = 0; i < graph_types.size(); ++i) {
    if (graph_types[i] == name) return static_cast<DType>(i);
  }
  return internal::UnknownName("dtype", name, graph_types);
}

}  // namespace plait
