#include "plait/graph/params/scaling.h"
#include "plait/ops/precision/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/kernel_context.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/precision/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// Returns whether the results are finite.
template <class T, class Result>
bool UnscaleRange(const KernelContext& context, float factor, int64_t begin, int64_t end) {
  Vec nan_probe = hn::Zero(kFloats);
  ForEachVector(begin, end,
                [&, x = context.input<T>(0), y = context.output<Result>(0)](int64_t i, auto lanes)
                    PLAIT_SIMD {
                      const Vec value = hn::Mul(Read(x + i, lanes), Splat(factor));
                      nan_probe = hn::Or(nan_probe, hn::Sub(value, value));
                      Write(value, y + i, lanes);
                    });
  return hn::AllFalse(kFloats, hn::IsNaN(nan_probe));
}

KernelFn PrepareUnscale(const UnscaleKernel& /*kernel*/, const Signature& signature) {
  const auto unscale = WithStorageType(signature.inputs[0].dtype, [&]<class T>(T) {
    return signature.outputs[0].dtype == DType::kF32 ? &UnscaleRange<T, float>
                                                     : &UnscaleRange<T, T>;
  });
  return [unscale, count = signature.outputs[0].size()](const KernelContext& context) {
    const Scaling scaling = *context.input<Scaling>(1);
    context.ParallelFor(count, GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      if (!unscale(context, 1 / scaling.scale, begin, end) && scaling.checked != 0) {
        context.Fail(BadInput(Scaling::kOverflow));
      }
    });
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(UnscaleKernel, PrepareUnscale)

}  // namespace plait::internal
#endif
