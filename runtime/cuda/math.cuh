// Defines the scalar arithmetic that kernels share.
#pragma once

#include <limits>
#include <type_traits>

#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();

inline constexpr float kLog2E = 1.44269504F;

// Returns 2^x in one instruction. What would be subnormal is zero.
__device__ inline float Exp2(float power) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return power < -126 ? 0 : exp2f(power);
#endif
}

// Returns e^x, as accurately as expf where the result is not tiny beside 1.
__device__ inline float BoundedExp(float at_most_zero) { return Exp2(at_most_zero * kLog2E); }

// Returns 1 / x in one instruction, within 1 ulp.
__device__ inline float Reciprocal(float at_least_one) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(at_least_one));
  return at_least_one;
#else
  return 1 / at_least_one;
#endif
}

__device__ inline float MulAdd(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline uint64_t MulAdd(uint64_t a, uint64_t b, uint64_t c) { return a * b + c; }

template <class Value>
__device__ Value WrappingSum(Value a, Value b) {
  using Number = std::conditional_t<std::is_integral_v<Value>, uint64_t, Value>;
  return static_cast<Value>(static_cast<Number>(a) + b);
}

}  // namespace plait::internal::cuda
