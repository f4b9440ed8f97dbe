// Defines the types of a tensor's elements.
#pragma once

#include <cstdint>
#include <string_view>

#include "plait/runtime/base/status_fwd.h"

namespace plait {

enum class DType : uint8_t {
  kF32,
  kF16,
  kBF16,
  kI64,
  kI32,
  kU8,
  kBool,
  // Files and callers may hold the types below, which are converted on their way into a graph.
  kF64,
  kI8,
  kI16,
  kU16,
  kU32,
  kU64,
};

constexpr bool IsHalf(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF64 || IsHalf(dtype);
}
// Returns whether a var may have this type.
constexpr bool IsGraphType(DType dtype) { return dtype <= DType::kBool; }

// Returns the size of one element in bytes.
int64_t SizeOf(DType dtype);

// Returns "f32", "bf16", "bool" and so on.
std::string_view Name(DType dtype);

// Returns the graph type that has this name.
absl::StatusOr<DType> ParseDType(std::string_view name);

template <class Sink>
void AbslStringify(Sink& sink, DType dtype) {
  sink.Append(Name(dtype));
}

// Returns the dtype whose elements are the C++ type T.
template <class T>
constexpr DType DTypeOf() = delete;
// clang-format off
template <> constexpr DType DTypeOf<float>() { return DType::kF32; }
template <> constexpr DType DTypeOf<double>() { return DType::kF64; }
template <> constexpr DType DTypeOf<int64_t>() { return DType::kI64; }
template <> constexpr DType DTypeOf<int32_t>() { return DType::kI32; }
template <> constexpr DType DTypeOf<uint8_t>() { return DType::kU8; }
// clang-format on

}  // namespace plait
