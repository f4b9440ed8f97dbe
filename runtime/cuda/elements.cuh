// Defines the element types of kernels, and the conversions between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>
#include <type_traits>

#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {

// A bool in a file may hold any byte.
enum class Bool : uint8_t {};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

// These call `visit` with a value of the type that stores such elements. A kernel dispatches once
// for many elements, or else the host does, to choose a kernel's instance.
template <class Visit>
__device__ void WithType(DType dtype, const Visit& visit) {
  if (dtype == DType::kBF16) return visit(__nv_bfloat16());
  if (dtype == DType::kF16) return visit(__half());
  if (dtype == DType::kF32) return visit(float());
  if (dtype == DType::kBool) return visit(Bool());
  if (dtype == DType::kI64) return visit(int64_t());
  if (dtype == DType::kI32) return visit(int32_t());
  return visit(uint8_t());
}

template <class Visit>
auto WithFloatType(DType dtype, const Visit& visit) {
  if (dtype == DType::kBF16) return visit(__nv_bfloat16());
  return dtype == DType::kF16 ? visit(__half()) : visit(float());
}

template <class Visit>
auto WithBits(int64_t bytes, const Visit& visit) {
  if (bytes == 2) return visit(uint16_t());
  if (bytes == 4) return visit(uint32_t());
  if (bytes == 1) return visit(uint8_t());
  return visit(uint64_t());
}

// Truncates, and sets the last bit if that lost anything. Rounding the result to a half type is
// then the same as rounding once.
__device__ inline float RoundToOdd(int64_t value) {
  uint64_t magnitude = value < 0 ? -static_cast<uint64_t>(value) : value;
  float scale = value < 0 ? -1 : 1;
  for (; magnitude >> 24 != 0; scale *= 2) magnitude = magnitude >> 1 | (magnitude & 1);
  return static_cast<float>(magnitude) * scale;
}

// Converts as the `cast` operator does, except that an integer wraps.
template <class To, class From>
__device__ To Convert(From value) {
  if constexpr (kIsHalf<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return Convert<To>(value == Bool{} ? 0 : 1);
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(value != 0);
  } else if constexpr (kIsHalf<To> && std::is_integral_v<From>) {
    return To(RoundToOdd(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return value == value ? static_cast<To>(value) : 0;
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace plait::internal::cuda
