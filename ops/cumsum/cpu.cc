#include "plait/ops/cumsum/kernels.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {

KernelFn CumsumKernel::ForCpu(const Signature& signature) const {
  return WithInputType(signature, [&]<class T>(T) -> KernelFn {
    return [*this, continues = signature.inputs.size() > 1](const KernelContext& context) {
      constexpr int kWidth = 16;
      const Operands<T> data{context.input<T>(0),
                             continues ? context.input<typename Operands<T>::Total>(1) : nullptr,
                             context.output(0)};
      const int64_t strips = CeilDiv(inner, kWidth);
      const int64_t grain = GrainFor(std::min(length, kLeaf) * CeilDiv(inner, strips));
      context.ParallelFor(outer * leaves() * strips, grain,
                          [&](int64_t begin, int64_t end, int /*lane*/) {
                            for (int64_t i = begin; i < end; ++i) {
                              inner == 1 ? Scan<1>(data, i, 0)
                                         : Scan<kWidth>(data, i / strips, i % strips * kWidth);
                            }
                          });
    };
  });
}

}  // namespace plait::internal
