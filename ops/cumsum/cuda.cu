#include "plait/ops/cumsum/kernels.h"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

template <class T>
struct CumsumArguments {
  CumsumKernel kernel;
  CumsumKernel::Operands<T> data;
  int64_t threads;
};

template <class T>
__global__ void ScanLeaves(const __grid_constant__ CumsumArguments<T> a) {
  ForEachItem(a.threads, [&](int64_t i) {
    a.kernel.template Scan<1>(a.data, i / a.kernel.inner, i % a.kernel.inner);
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn CumsumKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  return WithInputType(signature, [&]<class T>(T) -> cuda::KernelFn {
    return [*this, continues = signature.inputs.size() > 1](const cuda::Stream& stream) {
      const Operands<T> data{stream.input<T>(0),
                             continues ? stream.input<typename Operands<T>::Total>(1) : nullptr,
                             stream.output(0)};
      const int64_t threads = outer * leaves() * inner;
      stream.Launch(cuda::ScanLeaves<T>, cuda::GridFor(threads), {*this, data, threads});
    };
  });
}

}  // namespace plait::internal
