#include <array>

#include "plait/ops/optimiser/kernels.h"
#include "plait/runtime/call.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/optimiser/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

void Descend(const Call& call, int states, DescentKernel::Factors f, int64_t begin, int64_t end) {
  std::array<const float*, 4> in{};
  std::array<float*, 3> out{};
  for (int k = 0; k < 2 + states; ++k) in[k] = call.input<float>(2 + k);
  for (int k = 0; k < 1 + states; ++k) out[k] = call.output<float>(k);
  ForEachVector(begin, end, [=](int64_t i, auto lanes) PLAIT_SIMD {
    const Vec weight = Read(in[0] + i, lanes);
    const Vec gradient = hn::Mul(Read(in[1] + i, lanes), Splat(f.gradient));
    if (states < 2) {
      Vec push = hn::MulAdd(weight, Splat(f.decay), gradient);
      if (states == 1) {
        push = hn::MulAdd(Read(in[2] + i, lanes), Splat(f.beta1), push);
        Write(push, out[1] + i, lanes);
      }
      return Write(hn::NegMulAdd(push, Splat(f.rate), weight), out[0] + i, lanes);
    }
    const Vec m =
        hn::MulAdd(Read(in[2] + i, lanes), Splat(f.beta1), hn::Mul(gradient, Splat(f.rest1)));
    const Vec v = hn::MulAdd(Read(in[3] + i, lanes), Splat(f.beta2),
                             hn::Mul(hn::Mul(gradient, Splat(f.rest2)), gradient));
    const Vec spread = hn::Add(hn::Sqrt(hn::Mul(v, Splat(f.second))), Splat(f.eps));
    Write(hn::NegMulAdd(hn::Div(m, spread), Splat(f.first), hn::Mul(weight, Splat(f.decay))),
          out[0] + i, lanes);
    Write(m, out[1] + i, lanes);
    Write(v, out[2] + i, lanes);
  });
}

Routine PrepareDescent(const DescentKernel& kernel, const Signature& signature) {
  return [kernel, states = Count(signature.outputs) - 1,
          count = signature.outputs[0].size()](const Call& call) {
    const auto factors = kernel.FactorsAt(*call.input<int64_t>(0), *call.input<float>(1));
    call.ParallelFor(count, GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      Descend(call, states, factors, begin, end);
    });
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_ROUTINE(DescentKernel, PrepareDescent)

}  // namespace plait::internal
#endif
