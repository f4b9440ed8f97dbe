#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cuda/gemm.h"

namespace plait::internal {

cuda::KernelFn MatMulKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const int last = Count(signature.inputs) - 1;
  const cuda::Product product{
      .a = signature.inputs[0],
      .b = signature.inputs[1],
      .c = signature.outputs[0],
      .bias = has_bias ? std::optional(signature.inputs[2].dtype) : std::nullopt,
      .has_addend = has_addend,
      .accumulates = accumulates,
      .start = resumes ? std::optional(signature.inputs[last]) : std::nullopt};
  return [*this, last, gemm = cuda::PrepareGemm(product, setup)](const cuda::Stream& stream) {
    const auto input = [&](bool has, int index) { return has ? stream.input(index) : nullptr; };
    gemm(stream, {.a = stream.input(0),
                  .b = stream.input(1),
                  .c = stream.output(0),
                  .addend = input(has_addend, has_bias ? 3 : 2),
                  .bias = input(has_bias, 2),
                  .start = input(resumes, last)});
  };
}

}  // namespace plait::internal
