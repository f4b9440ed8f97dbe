#include "plait/graph/schedule/update_check.h"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct UpdateCheckArguments {
  UpdateCheckKernel::Limits limits;
  int64_t count;
  const std::byte* old;
  const std::byte* next;
  DeviceError* device_error;
};

template <class Bits>
__global__ void CheckUpdate(const __grid_constant__ UpdateCheckArguments a) {
  bool spoilt = false;
  ForEachItem(a.count, [&](int64_t i) {
    const Bits next = reinterpret_cast<const Bits*>(a.next)[i];
    if (a.limits.Allow(next)) return;
    spoilt = spoilt || a.limits.Spoils(reinterpret_cast<const Bits*>(a.old)[i], next);
  });
  if (spoilt) a.device_error->Raise(0);
}

}  // namespace
}  // namespace cuda

cuda::KernelFn UpdateCheckKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  setup.explain = [*this](int64_t /*value*/) { return Refusal(); };
  const Layout& param = signature.inputs[0];
  const auto kernel =
      IsHalf(param.dtype) ? &cuda::CheckUpdate<uint16_t> : &cuda::CheckUpdate<uint32_t>;
  return
      [kernel, limits = LimitsFor(param.dtype), count = param.size()](const cuda::Stream& stream) {
        stream.Launch(kernel, cuda::GridFor(count),
                      {limits, count, stream.input(0), stream.input(1), stream.device_error()});
      };
}

}  // namespace plait::internal
