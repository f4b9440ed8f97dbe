#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "plait/ops/optimiser/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/kernel_context.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/optimiser/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

template <class T>
bool AllFinite(const std::byte* input, int64_t begin, int64_t end) {
  bool finite = true;
  ForEachVector(begin, end, [&](int64_t i, auto lanes) PLAIT_SIMD {
    const Vec values = Read(reinterpret_cast<const T*>(input) + i, lanes);
    finite = finite && hn::AllTrue(kFloats, hn::IsFinite(values));
  });
  return finite;
}

KernelFn PrepareBeginStep(const BeginStepKernel& /*kernel*/, const Signature& signature) {
  const auto all_finite =
      WithStorageType(signature.inputs[1].dtype, []<class T>(T) { return &AllFinite<T>; });
  return [all_finite](const KernelContext& context) {
    *context.output<int64_t>(0) = *context.input<int64_t>(0) + 1;
    if (!all_finite(context.input(1), 0, 1)) {
      context.Fail(BadInput(StepFaultMessage(StepFault::kLoss)));
    } else if (!std::isfinite(*context.input<float>(2))) {
      context.Fail(BadInput(StepFaultMessage(StepFault::kNorm)));
    }
  };
}

template <class T, class Gradient = T>
StepFault Descend(const KernelContext& context, int outputs, DescentRule::Factors f, int64_t begin,
                  int64_t end) {
  constexpr bool kHalf = !std::is_same_v<T, float>;
  enum State : uint8_t { kRemainder, kMomentum, kVariance };
  std::array<const float*, 3> in{};
  std::array<float*, 3> out{};
  for (int k = 1; k < outputs; ++k) {
    in[kHalf ? k - 1 : k] = context.input<float>(3 + k);
    out[kHalf ? k - 1 : k] = context.output<float>(k);
  }
  // Each result is multiplied by 0 and added to this, which stays 0 only if they are all finite.
  Vec nan_probe = hn::Zero(kFloats);
  ForEachVector(
      begin, end,
      [=, &nan_probe, weights = context.input<T>(2), gradients = context.input<Gradient>(3),
       next = context.output<T>(0)](int64_t i, auto lanes) PLAIT_SIMD {
        const Vec old = Read(weights + i, lanes);
        Vec weight = old;
        if constexpr (kHalf) weight = hn::Add(weight, Read(in[kRemainder] + i, lanes));
        const Vec gradient = hn::Mul(Read(gradients + i, lanes), Splat(f.gradient));
        if (in[kVariance] == nullptr) {
          Vec update = hn::MulAdd(weight, Splat(f.decay), gradient);
          if (in[kMomentum] != nullptr) {
            update = hn::MulAdd(Read(in[kMomentum] + i, lanes), Splat(f.beta1), update);
            Write(update, out[kMomentum] + i, lanes);
          }
          weight = hn::NegMulAdd(update, Splat(f.rate), weight);
        } else {
          const Vec m = hn::MulAdd(Read(in[kMomentum] + i, lanes), Splat(f.beta1),
                                   hn::Mul(gradient, Splat(f.rest1)));
          const Vec v = hn::MulAdd(Read(in[kVariance] + i, lanes), Splat(f.beta2),
                                   hn::Mul(hn::Mul(gradient, Splat(f.rest2)), gradient));
          const Vec denominator = hn::Add(hn::Sqrt(hn::Mul(v, Splat(f.second))), Splat(f.eps));
          weight = hn::NegMulAdd(hn::Div(m, denominator), Splat(f.first),
                                 hn::Mul(weight, Splat(f.decay)));
          Write(m, out[kMomentum] + i, lanes);
          Write(v, out[kVariance] + i, lanes);
          nan_probe = hn::MulAdd(v, Splat(0), nan_probe);
        }
        const Vec bounded = hn::Clamp(weight, Splat(f.low), Splat(f.high));
        weight = hn::IfThenElse(hn::IsFinite(weight), bounded, weight);
        Write(weight, next + i, lanes);
        const Vec rounded = kHalf ? Read(next + i, lanes) : weight;
        if constexpr (kHalf) {
          const Vec remainder = hn::IfThenZeroElse(hn::IsInf(rounded), hn::Sub(weight, rounded));
          Write(remainder, out[kRemainder] + i, lanes);
        }
        const Vec changed = hn::IfThenZeroElse(hn::Eq(rounded, old), rounded);
        nan_probe = hn::MulAdd(Keep(changed, Splat(0), lanes), Splat(0), nan_probe);
      });
  if (hn::AllFalse(kFloats, hn::IsNaN(nan_probe))) return StepFault::kNone;
  return AllFinite<Gradient>(context.input(3), begin, end) ? StepFault::kResult
                                                           : StepFault::kGradient;
}

KernelFn PrepareDescent(const DescentKernel& kernel, const Signature& signature) {
  const DType dtype = signature.outputs[0].dtype;
  const auto descend = signature.inputs[3].dtype != dtype
                           ? &Descend<hwy::float16_t, float>
                           : WithStorageType(dtype, []<class T>(T) { return &Descend<T>; });
  return [kernel, descend, outputs = Count(signature.outputs),
          count = signature.outputs[0].size()](const KernelContext& context) {
    const auto factors =
        kernel.rule.FactorsAt(*context.input<int64_t>(0), *context.input<float>(1));
    context.ParallelFor(count, GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      const StepFault fault = descend(context, outputs, factors, begin, end);
      if (fault != StepFault::kNone) context.Fail(BadInput(StepFaultMessage(fault, kernel.param)));
    });
  };
}

template <class T>
float SumOfSquares(const std::byte* input, int64_t begin, int64_t count) {
  const T* x = reinterpret_cast<const T*>(input) + begin;
  return static_cast<float>(SumOf(count, [x](int64_t i, auto lanes) PLAIT_SIMD {
    const Vec values = Read(x + i, lanes);
    return hn::Mul(values, values);
  }));
}

KernelFn PrepareSquares(const SquaresKernel& /*kernel*/, const Signature& signature) {
  struct Chunk {
    float (*sum)(const std::byte*, int64_t, int64_t);
    int input;
    int64_t begin, count;
  };
  std::vector<Chunk> chunks;
  for (int k = 0; k < Count(signature.inputs); ++k) {
    const Layout& x = signature.inputs[k];
    const auto sum = WithStorageType(x.dtype, []<class T>(T) { return &SumOfSquares<T>; });
    for (int64_t begin = 0; begin < x.size(); begin += SquaresKernel::kChunk) {
      chunks.push_back({sum, k, begin, std::min(x.size() - begin, SquaresKernel::kChunk)});
    }
  }
  return [chunks](const KernelContext& context) {
    context.ParallelFor(Count(chunks), 1, [&](int64_t i, int64_t /*end*/, int /*lane*/) {
      const auto& [sum, input, begin, count] = chunks[i];
      context.output<float>(0)[i] = sum(context.input(input), begin, count);
    });
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(BeginStepKernel, PrepareBeginStep)
PLAIT_DISPATCH_KERNEL_FN(DescentKernel, PrepareDescent)
PLAIT_DISPATCH_KERNEL_FN(SquaresKernel, PrepareSquares)

}  // namespace plait::internal
#endif
