#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cuda/gemm.h"

namespace plait::internal {

cuda::KernelFn MatMulKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const cuda::Product product{signature.inputs[0], signature.inputs[1], signature.outputs[0],
                              has_bias ? std::optional(signature.inputs[2].dtype) : std::nullopt,
                              has_addend};
  return [gemm = cuda::PrepareGemm(product, setup), bias = has_bias ? 2 : 0,
          addend = has_addend ? Count(signature.inputs) - 1 : 0](const cuda::Stream& stream) {
    const auto input = [&](int index) { return index == 0 ? nullptr : stream.input(index); };
    gemm(stream, {stream.input(0), stream.input(1), stream.output(0), input(addend), input(bias)});
  };
}

}  // namespace plait::internal
