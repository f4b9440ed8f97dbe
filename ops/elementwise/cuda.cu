#include <algorithm>
#include <array>
#include <string_view>

#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/cuda/map.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// sigmoid(x) and 1 - sigmoid(x), each accurate where it is small.
struct Logistic {
  __device__ explicit Logistic(float x) {
    const float e = expf(-fabsf(x));
    const float large = 1 / (1 + e);
    rising = x < 0 ? e * large : large;
    falling = x < 0 ? large : e * large;
  }

  // The derivative of x * sigmoid(u), for the u that this is of, where `slope` is du / dx.
  __device__ float GatedSlope(float x, float slope) const {
    return fmaf(rising * falling * x, slope, rising);
  }

  float rising;
  float falling;
};

__device__ Logistic GeluGate(float x) { return Logistic(x * fmaf(x * x, kGeluCubic, kGeluLinear)); }
__device__ float NormalCdf(float x) { return 0.5F * erfcf(x * -0.707106781F); }
__device__ float NormalDensity(float x) { return 0.398942280F * expf(-0.5F * x * x); }

// One kernel has every function. The choice is the same for all its threads, so it costs little.
struct AnyFunction {
  // clang-format off
  enum Id : uint8_t {
    kAdd, kSub, kMul, kNeg, kMaximum, kMinimum, kRelu, kEqual, kLess, kNot, kWhere, kDiv, kExp, kLog,
    kSqrt, kRsqrt, kSin, kCos, kTanh, kSigmoid, kSilu, kSiluGrad, kGelu, kGeluGrad, kGeluTanh,
    kGeluTanhGrad, kErf, kPow, kCount,
  };
  static constexpr std::array<std::string_view, kCount> kNames = {
    "add", "sub", "mul", "neg", "maximum", "minimum", "relu", "equal", "less", "not", "where", "div",
    "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "silu", "silu_grad", "gelu",
    "gelu_grad", "gelu_tanh", "gelu_tanh_grad", "erf", "pow",
  };

  template <class Value>
  __device__ Value operator()(Value a, Value b, Value c) const {
    // Arithmetic on integers wraps.
    using Number = std::conditional_t<std::is_integral_v<Value>, uint64_t, Value>;
    switch (id) {
      case kAdd: return static_cast<Number>(a) + b;
      case kSub: return static_cast<Number>(a) - b;
      case kMul: return static_cast<Number>(a) * b;
      case kNeg: return -static_cast<Number>(a);
      case kMaximum: return a > b || a != a ? a : b;
      case kMinimum: return a < b || a != a ? a : b;
      case kRelu: return a <= 0 ? 0 : a;
      case kEqual: return a == b;
      case kLess: return a < b;
      case kNot: return a == 0;
      case kWhere: return a != 0 ? b : c;
      default: break;
    }
    if constexpr (std::is_integral_v<Value>) {
      return 0;
    } else {
      return OfFloats(a, b);
    }
  }

  __device__ float OfFloats(float x, float y) const {
    switch (id) {
      case kDiv: return x / y;
      case kExp: return expf(x);
      case kLog: return logf(x);
      case kSqrt: return sqrtf(x);
      case kRsqrt: return 1 / sqrtf(x);
      case kSin: return sinf(x);
      case kCos: return cosf(x);
      case kTanh: return tanhf(x);
      case kErf: return erff(x);
      case kPow: return powf(x, y);
      case kSigmoid: return Logistic(x).rising;
      case kSilu: return x * Logistic(x).rising;
      case kSiluGrad: return y * Logistic(x).GatedSlope(x, 1);
      case kGelu: return x * NormalCdf(x);
      case kGeluGrad: return y * fmaf(x, NormalDensity(x), NormalCdf(x));
      case kGeluTanh: return x * GeluGate(x).rising;
      default: return y * GeluGate(x).GatedSlope(x, fmaf(x * x, 3 * kGeluCubic, kGeluLinear));
    }
  }
  // clang-format on

  Id id;
};

}  // namespace
}  // namespace cuda

cuda::Routine ElementwiseKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  using cuda::AnyFunction;
  const DType dtype = signature.inputs.back().dtype;
  const auto id = static_cast<AnyFunction::Id>(std::ranges::find(AnyFunction::kNames, function) -
                                               AnyFunction::kNames.begin());
  if (id >= (IsFloat(dtype) ? AnyFunction::kCount : AnyFunction::kDiv)) return nullptr;
  return cuda::MapAs(dtype, signature, AnyFunction{id});
}

}  // namespace plait::internal
