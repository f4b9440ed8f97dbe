#include "plait/graph/params/scaling.h"
#include "plait/ops/precision/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct UnscaleArguments {
  int64_t packs;
  const std::byte* gradient;
  const Scaling* scaling;
  std::byte* unscaled;
  DeviceError* device_error;
};

template <class T, class Result, int kWidth>
__global__ void UnscaleGradient(const __grid_constant__ UnscaleArguments a) {
  const float factor = 1 / a.scaling->scale;
  bool finite = true;
  ForEachItem(a.packs, [&](int64_t i) {
    Pack<float, kWidth> values = PacksAt<T, kWidth>(a.gradient)[i].template As<float>();
    PLAIT_UNROLLED
    for (int k = 0; k < kWidth; ++k) {
      values[k] *= factor;
      finite = finite && fabsf(values[k]) < kInfinity;
    }
    PacksAt<Result, kWidth>(a.unscaled)[i] = values.template As<Result>();
  });
  if (!finite && a.scaling->checked != 0) a.device_error->Raise(0);
}

}  // namespace
}  // namespace cuda

cuda::KernelFn UnscaleKernel::ForCuda(const Signature& signature, cuda::Setup& setup) {
  setup.explain = [](int64_t /*value*/) { return std::string(Scaling::kOverflow); };
  constexpr int kWidth = cuda::kVectorBytes / sizeof(float);
  const Layout& gradient = signature.inputs[0];
  const bool packed = gradient.size() % kWidth == 0 && gradient.offset % kWidth == 0;
  const auto kernel = cuda::WithFloatType(gradient.dtype, [&]<class T>(T) {
    if (signature.outputs[0].dtype == DType::kF32) {
      return packed ? &cuda::UnscaleGradient<T, float, kWidth>
                    : &cuda::UnscaleGradient<T, float, 1>;
    }
    return packed ? &cuda::UnscaleGradient<T, T, kWidth> : &cuda::UnscaleGradient<T, T, 1>;
  });
  return [kernel, packs = gradient.size() / (packed ? kWidth : 1)](const cuda::Stream& stream) {
    stream.Launch(kernel, cuda::GridFor(packs),
                  {packs, stream.input(0), stream.input<Scaling>(1), stream.output(0),
                   stream.device_error()});
  };
}

}  // namespace plait::internal
