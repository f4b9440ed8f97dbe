#include "plait/ops/source/kernels.h"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct ArangeArguments {
  int64_t count;
  AnyRows result;
};

__global__ void FillIota(const __grid_constant__ ArangeArguments a) {
  ForEachItem(a.count, [&](int64_t i) { a.result.Write(i, i); });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ArangeKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  return [result = signature.outputs[0]](const cuda::Stream& stream) {
    cuda::ArangeArguments arguments{result.size(), cuda::AnyRows(result)};
    arguments.result.Bind(stream.output(0));
    stream.Launch(cuda::FillIota, cuda::GridFor(arguments.count), arguments);
  };
}

}  // namespace plait::internal
