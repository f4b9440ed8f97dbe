#include "plait/ops/elementwise/integer.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/cuda/map.cuh"
#include "plait/runtime/cuda/math.cuh"

namespace plait::internal {
namespace cuda::formulas {
namespace {

#define PLAIT_FORMULA __device__ __forceinline__

using Vec = float;
using scalar::IfThenElse;
using scalar::Or;
using scalar::Truth;

PLAIT_FORMULA float Splat(float x) { return x; }
PLAIT_FORMULA float Neg(float x) { return -x; }
PLAIT_FORMULA float Abs(float x) { return fabsf(x); }
PLAIT_FORMULA bool IsNaN(float x) { return x != x; }
PLAIT_FORMULA float Floor(float x) { return floorf(x); }
PLAIT_FORMULA float Round(float x) { return rintf(x); }
PLAIT_FORMULA float Quotient(float x, float y) { return truncf(x / y); }
PLAIT_FORMULA float Sqrt(float x) { return sqrtf(x); }
PLAIT_FORMULA float Exp(float x) { return expf(x); }
PLAIT_FORMULA float Tanh(float x) { return tanhf(x); }

// These are too long to repeat for each of a thread's elements.
[[gnu::noinline]] __device__ float Log(float x) { return logf(x); }
[[gnu::noinline]] __device__ float Expm1(float x) { return expm1f(x); }
[[gnu::noinline]] __device__ float Log1p(float x) { return log1pf(x); }
[[gnu::noinline]] __device__ float Remainder(float x, float y) { return fmodf(x, y); }
[[gnu::noinline]] __device__ float Sin(float x) { return sinf(x); }
[[gnu::noinline]] __device__ float Cos(float x) { return cosf(x); }
[[gnu::noinline]] __device__ float Erf(float x) { return erff(x); }
[[gnu::noinline]] __device__ float Pow(float x, float y) { return powf(x, y); }

template <class... Rest>
PLAIT_FORMULA float Polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return fmaf(Polynomial(x, rest...), x, first);
  }
}

#include "plait/ops/elementwise/formulas-inl.h"
#undef PLAIT_FORMULA

struct AllFunctions {
  template <class Value, int kWidth, class... Others>
  static __device__ void Apply(uint8_t function, Pack<Value, kWidth>& x, const Others&... others) {
    constexpr bool kIntegers = std::is_integral_v<Value>;
    using V = std::conditional_t<kIntegers, Integer, float>;
    WithFormula(static_cast<Function>(function), [&]<class F>(F) {
      if constexpr (F::kArity == 1 + sizeof...(Others) && (F::kTakesIntegers || !kIntegers)) {
        PLAIT_UNROLLED
        for (int k = 0; k < kWidth; ++k) {
          const std::array<V, 3> in = {static_cast<V>(x[k]), static_cast<V>(others[k])...};
          x[k] = static_cast<Value>(F::Of(in[0], in[1], in[2]));
        }
      }
    });
  }
};

}  // namespace
}  // namespace cuda::formulas

cuda::KernelFn FormulaKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  return cuda::Map(cuda::MapTiles<cuda::formulas::AllFunctions>, formula, signature);
}

cuda::KernelFn ElementwiseKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const FormulaKernel alone{Formula::Of(static_cast<uint8_t>(function), signature)};
  return alone.ForCuda(signature, setup);
}

}  // namespace plait::internal
