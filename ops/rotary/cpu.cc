#include "plait/ops/rotary/kernels.h"
#include "plait/runtime/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/rotary/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void RotateRow(const T* x, const T* cos, const T* sin, T* y, int64_t half) {
  ForEachVector(0, half, [=](int64_t i, auto lanes) PLAIT_SIMD {
    const int64_t j = i + half;
    const Vec a = Read(x + i, lanes);
    const Vec b = Read(x + j, lanes);
    Write(hn::Sub(hn::Mul(a, Read(cos + i, lanes)), hn::Mul(b, Read(sin + i, lanes))), y + i,
          lanes);
    Write(hn::Add(hn::Mul(b, Read(cos + j, lanes)), hn::Mul(a, Read(sin + j, lanes))), y + j,
          lanes);
  });
}

KernelFn PrepareRotary(const RotaryKernel& /*kernel*/, const Signature& signature) {
  return WithStorageType(signature.outputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return [rows = Rows(signature.inputs)](const KernelContext& context) {
      rows.ForEach(context, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
        const auto input = [&](int i) { return At(context.input<T>(i), at[i]); };
        RotateRow(input(0), input(1), input(2), context.output<T>(0) + row * rows.length(),
                  rows.length() / 2);
      });
    };
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(RotaryKernel, PrepareRotary)

}  // namespace plait::internal
#endif
