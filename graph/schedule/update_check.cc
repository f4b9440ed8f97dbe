#include "plait/graph/schedule/update_check.h"

#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {
namespace {

template <class Bits>
bool AnySpoilt(const KernelContext& context, UpdateCheckKernel::Limits limits, int64_t begin,
               int64_t end) {
  const Bits* old = context.input<Bits>(0);
  const Bits* next = context.input<Bits>(1);
  // The usual case needs no branch, and does not read the old values.
  uint32_t suspect = 0;
  for (int64_t i = begin; i < end; ++i) suspect |= limits.Allow(next[i]) ? 0 : 1;
  for (int64_t i = begin; suspect != 0 && i < end; ++i) {
    if (limits.Spoils(old[i], next[i])) return true;
  }
  return false;
}

}  // namespace

std::string UpdateCheckKernel::Refusal() const {
  return absl::StrCat(subject, " ", allows_infinity ? "has a NaN" : "is not finite", kStepRefused);
}

KernelFn UpdateCheckKernel::ForCpu(const Signature& signature) const {
  const Layout& param = signature.inputs[0];
  return [*this, limits = LimitsFor(param.dtype), count = param.size(),
          any_spoilt = IsHalf(param.dtype) ? &AnySpoilt<uint16_t>
                                           : &AnySpoilt<uint32_t>](const KernelContext& context) {
    context.ParallelFor(count, GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      if (any_spoilt(context, limits, begin, end)) context.Fail(BadInput(Refusal()));
    });
  };
}

}  // namespace plait::internal
