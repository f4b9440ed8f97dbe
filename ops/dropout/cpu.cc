#include <algorithm>

#include "plait/ops/dropout/kernels.h"
#include "plait/runtime/cpu/walk.h"
#include "plait/runtime/kernel/kernel_context.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/dropout/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// The elements' indices start at `index`, are `stride` apart, and share their high half.
template <class T>
void DropRun(const DropoutKernel& kernel, DropoutKey key, int64_t index, int64_t stride, const T* x,
             T* y, int64_t count) {
  constexpr hn::RebindToUnsigned<Floats> kWords;
  const auto word = [&](auto value)
                        PLAIT_SIMD { return hn::Set(kWords, static_cast<uint32_t>(value)); };
  const auto second = word(key.second(index));
  const auto threshold = word(kernel.threshold);
  const Vec factor = Splat(kernel.factor);
  auto counter = hn::MulAdd(hn::Iota(kWords, 0), word(stride), word(index + key.first()));
  ForEachVector(0, count, [&](int64_t i, auto lanes) PLAIT_SIMD {
    auto hash = hn::Xor(counter, hn::ShiftRight<DropoutKey::kShift1>(counter));
    hash = hn::MulAdd(hash, word(DropoutKey::kFactor1), second);
    hash = hn::Xor(hash, hn::ShiftRight<DropoutKey::kShift2>(hash));
    hash = hn::Mul(hash, word(DropoutKey::kFactor2));
    hash = hn::Xor(hash, hn::ShiftRight<DropoutKey::kShift3>(hash));
    hash = hn::Mul(hash, word(DropoutKey::kFactor3));
    const Mask dropped = hn::RebindMask(kFloats, hn::Lt(hash, threshold));
    Write(hn::IfThenZeroElse(dropped, hn::Mul(Read(x + i, lanes), factor)), y + i, lanes);
    counter = hn::Add(counter, word(stride * kLanes));
  });
}

template <class T>
void Drop(const KernelContext& context, const DropoutKernel& kernel, const Walk& indices,
          int64_t begin, int64_t end) {
  const DropoutKey key(kernel.stream, *context.input<int64_t>(1));
  const int64_t stride = std::max<int64_t>(indices.step()[0], 1);
  indices.ForEachRun(begin, end, end, [&](const Walk::Offsets& at, int64_t length) {
    for (int64_t index = kernel.indices.offset + at[0]; length > 0;) {
      const int64_t count = std::min(length, ((index | UINT32_MAX) - index) / stride + 1);
      DropRun(kernel, key, index, stride, context.input<T>(0) + begin, context.output<T>(0) + begin,
              count);
      index += count * stride;
      begin += count;
      length -= count;
    }
  });
}

KernelFn PrepareDropout(const DropoutKernel& kernel, const Signature& signature) {
  const auto drop =
      WithStorageType(signature.outputs[0].dtype, []<class T>(T) { return &Drop<T>; });
  return [kernel, drop, indices = Walk({kernel.indices})](const KernelContext& context) {
    context.ParallelFor(indices.size(), GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      drop(context, kernel, indices, begin, end);
    });
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(DropoutKernel, PrepareDropout)

}  // namespace plait::internal
#endif
