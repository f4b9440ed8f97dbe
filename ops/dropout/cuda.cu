#include "plait/ops/dropout/kernels.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct DropoutArguments {
  uint64_t stream;
  uint32_t threshold;
  float factor;
  int64_t packs;
  int64_t first_index;
  Indexer<1> indices;
  const std::byte* x;
  const int64_t* step;
  std::byte* y;
};

template <class T, int kWidth>
__global__ void DropElements(const __grid_constant__ DropoutArguments a) {
  const DropoutKey key(a.stream, *a.step);
  ForEachItem(a.packs, [&](int64_t i) {
    const int64_t index = a.first_index + a.indices(i * kWidth)[0];
    const Pack<float, kWidth> x = PacksAt<T, kWidth>(a.x)[i].template As<float>();
    const auto element = [&](int k) {
      return key.Hash(index + k) < a.threshold ? 0.0F : x[k] * a.factor;
    };
    PacksAt<T, kWidth>(a.y)[i] = PackOf<kWidth>(element).template As<T>();
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn DropoutKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  const Layout& x = signature.inputs[0];
  const Layout runs = MergeAxes({&indices, 1})[0];
  const int64_t width = cuda::kVectorBytes / SizeOf(x.dtype);
  const bool packed =
      runs.strides.back() == 1 && runs.shape.back() % width == 0 && x.offset % width == 0;
  const auto kernel = cuda::WithFloatType(x.dtype, [&]<class T>(T) {
    return packed ? &cuda::DropElements<T, cuda::kVectorBytes / sizeof(T)>
                  : &cuda::DropElements<T, 1>;
  });
  const cuda::DropoutArguments arguments{stream,         threshold,
                                         factor,         x.size() / (packed ? width : 1),
                                         indices.offset, cuda::Indexer<1>({&indices, 1})};
  return [=](const cuda::Stream& queue) {
    cuda::DropoutArguments a = arguments;
    a.x = queue.input(0);
    a.step = queue.input<int64_t>(1);
    a.y = queue.output(0);
    queue.Launch(kernel, cuda::GridFor(a.packs), a);
  };
}

}  // namespace plait::internal
