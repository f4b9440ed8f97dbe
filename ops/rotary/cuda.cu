#include "plait/ops/rotary/kernels.h"
#include "plait/runtime/cuda/elements.cuh"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct RotaryArguments {
  int64_t pairs, half;
  Indexer<4> first_halves;  // It locates each pair's first element in x, cos, sin and y.
  std::array<const std::byte*, 3> inputs;
  std::byte* y;
};

template <class T>
__global__ void RotatePairs(const __grid_constant__ RotaryArguments a) {
  ForEachItem(a.pairs, [&](int64_t pair) {
    const auto at = a.first_halves(pair);
    const auto read = [&](int input, int64_t ahead) {
      return Convert<float>(reinterpret_cast<const T*>(a.inputs[input])[at[input] + ahead]);
    };
    const float first = read(0, 0);
    const float second = read(0, a.half);
    const float low = first * read(1, 0) - second * read(2, 0);
    const float high = second * read(1, a.half) + first * read(2, a.half);
    T* y = reinterpret_cast<T*>(a.y) + at[3];
    y[0] = Convert<T>(low);
    y[a.half] = Convert<T>(high);
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn RotaryKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  const Layout& y = signature.outputs[0];
  const int64_t half = y.shape.back() / 2;
  std::vector<Layout> halves = signature.inputs;
  halves.push_back(y);
  for (Layout& layout : halves) layout = layout.Slice(y.rank() - 1, 0, half);
  const cuda::RotaryArguments arguments{y.size() / 2, half, cuda::Indexer<4>(halves)};
  const auto kernel =
      cuda::WithFloatType(y.dtype, []<class T>(T) { return &cuda::RotatePairs<T>; });
  return [=](const cuda::Stream& stream) {
    cuda::RotaryArguments a = arguments;
    a.inputs = {stream.input(0), stream.input(1), stream.input(2)};
    a.y = stream.output(0);
    stream.Launch(kernel, cuda::GridFor(a.pairs), a);
  };
}

}  // namespace plait::internal
