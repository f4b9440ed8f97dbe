#include <array>
#include <cmath>

#include "plait/ops/elementwise/integer.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/cpu/map.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/elementwise/cpu.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h, which compiles them for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

#undef PLAIT_FORMULA
#define PLAIT_FORMULA HWY_INLINE

using hn::Abs;
using hn::Floor;
using hn::MulAdd;
using hn::Neg;
using hn::Round;
using scalar::IfThenElse;
using scalar::Or;
using scalar::Truth;

Vec Truth(Mask mask) { return hn::IfThenElseZero(mask, Splat(1)); }
Vec Reciprocal(Vec x) { return Splat(1) / x; }
Vec Quotient(Vec x, Vec y) { return hn::Trunc(x / y); }

// Highway's functions are accurate only within a range. Lanes outside it are rare, and are computed
// by libm.
HWY_NOINLINE Vec FallBackToLibm(Vec x, Vec y, float low, float high, float (*exact)(float)) {
  HWY_ALIGN std::array<float, kLanes> arguments;
  HWY_ALIGN std::array<float, kLanes> results;
  hn::Store(x, kFloats, arguments.data());
  hn::Store(y, kFloats, results.data());
  for (int64_t i = 0; i < kLanes; ++i) {
    const bool valid = arguments[i] >= low && arguments[i] <= high;
    if (!valid) results[i] = exact(arguments[i]);
  }
  return hn::Load(kFloats, results.data());
}

HWY_INLINE Vec ValidIn(Vec x, Vec y, float low, float high, float (*exact)(float)) {
  if (hn::AllTrue(kFloats, hn::And(hn::Ge(x, Splat(low)), hn::Le(x, Splat(high))))) return y;
  return FallBackToLibm(x, y, low, high, exact);
}

Vec Exp(Vec x) { return ValidIn(x, hn::Exp(kFloats, x), -kInfinity, 88, expf); }
Vec Expm1(Vec x) { return ValidIn(x, hn::Expm1(kFloats, x), -80, 80, expm1f); }
Vec Log(Vec x) { return ValidIn(x, hn::Log(kFloats, x), 1e-37F, 1e38F, logf); }
Vec Log1p(Vec x) { return ValidIn(x, hn::Log1p(kFloats, x), 0, 1e38F, log1pf); }
Vec Sin(Vec x) { return ValidIn(x, hn::Sin(kFloats, x), -8192, 8192, sinf); }
Vec Cos(Vec x) { return ValidIn(x, hn::Cos(kFloats, x), -8192, 8192, cosf); }
Vec Tanh(Vec x) { return ValidIn(x, hn::Tanh(kFloats, x), -1e38F, 1e38F, tanhf); }

// These functions are rare once patterns are fused, so libm computes each of their lanes.
HWY_NOINLINE Vec EachLane(Vec x, Vec y, float (*function)(float, float)) {
  HWY_ALIGN std::array<float, kLanes> first;
  HWY_ALIGN std::array<float, kLanes> second;
  hn::Store(x, kFloats, first.data());
  hn::Store(y, kFloats, second.data());
  for (int64_t i = 0; i < kLanes; ++i) first[i] = function(first[i], second[i]);
  return hn::Load(kFloats, first.data());
}
Vec Erf(Vec x) {
  return EachLane(x, x, [](float value, float /*unused*/) { return std::erf(value); });
}
Vec Pow(Vec x, Vec y) { return EachLane(x, y, powf); }
Vec Remainder(Vec x, Vec y) { return EachLane(x, y, fmodf); }

#include "plait/ops/elementwise/formulas-inl.h"

template <class F>
HWY_FLATTEN void FloatBlock(const float* const* in, float* out, int64_t count) {
  const float* a = in[0];
  const float* b = in[1];
  const float* c = in[2];
  ForEachVector(0, count, [=](int64_t i, auto lanes) PLAIT_SIMD {
    // A short vector is padded with ones, since every function has those on its fast path.
    const Vec first = Keep(Read(a + i, lanes), Splat(1), lanes);
    Write(F::Of(first, F::kArity > 1 ? Read(b + i, lanes) : first,
                F::kArity > 2 ? Read(c + i, lanes) : first),
          out + i, lanes);
  });
}

template <class F>
void IntegerBlock(const int64_t* const* in, int64_t* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto input = [&](int k) -> Integer { return k < F::kArity ? in[k][i] : 0; };
    out[i] = static_cast<int64_t>(F::Of(input(0), input(1), input(2)));
  }
}

KernelFn PrepareElementwise(const ElementwiseKernel& kernel, const Signature& signature) {
  return WithFormula(kernel.function, [&]<class F>(F) {
    if constexpr (F::kTakesIntegers) {
      if (!IsFloat(signature.inputs.back().dtype)) return Map(signature, IntegerBlock<F>);
    }
    return Map(signature, FloatBlock<F>);
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(ElementwiseKernel, PrepareElementwise)

}  // namespace plait::internal
#endif
