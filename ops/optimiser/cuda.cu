#include <array>

#include "plait/ops/optimiser/kernels.h"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct DescentArguments {
  DescentKernel kernel;
  int states;
  int64_t count;
  const int64_t* step;
  const float* norm;
  std::array<const float*, 4> in;
  std::array<float*, 3> out;
};

__global__ void Descend(const __grid_constant__ DescentArguments a) {
  const DescentKernel::Factors f = a.kernel.FactorsAt(*a.step, *a.norm);
  ForEachItem(a.count, [&](int64_t i) {
    const float weight = a.in[0][i];
    const float gradient = a.in[1][i] * f.gradient;
    if (a.states < 2) {
      float push = fmaf(weight, f.decay, gradient);
      if (a.states == 1) a.out[1][i] = push = fmaf(a.in[2][i], f.beta1, push);
      a.out[0][i] = fmaf(-push, f.rate, weight);
      return;
    }
    const float m = a.out[1][i] = fmaf(a.in[2][i], f.beta1, gradient * f.rest1);
    const float v = a.out[2][i] = fmaf(a.in[3][i], f.beta2, gradient * f.rest2 * gradient);
    a.out[0][i] = fmaf(-m / (sqrtf(v * f.second) + f.eps), f.first, weight * f.decay);
  });
}

}  // namespace
}  // namespace cuda

cuda::Routine DescentKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  return [kernel = *this, states = Count(signature.outputs) - 1,
          count = signature.outputs[0].size()](const cuda::Stream& stream) {
    cuda::DescentArguments a{kernel, states, count, stream.input<int64_t>(0),
                             stream.input<float>(1)};
    for (int k = 0; k < 2 + states; ++k) a.in[k] = stream.input<float>(2 + k);
    for (int k = 0; k < 1 + states; ++k) a.out[k] = stream.output<float>(k);
    // Each thread works out the factors, so it is given many elements.
    constexpr int64_t kEach = 16;
    stream.Launch(cuda::Descend, cuda::GridFor(CeilDiv(count, kEach)), a);
  };
}

}  // namespace plait::internal
