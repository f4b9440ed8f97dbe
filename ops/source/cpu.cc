#include "plait/ops/source/kernels.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {

KernelFn ArangeKernel::ForCpu(const Signature& signature) {
  const Layout& out = signature.outputs[0];
  return [count = out.size(), width = SizeOf(out.dtype),
          store = cpu::Storing(DType::kI64, out.dtype)](const KernelContext& context) {
    context.ParallelFor(count, GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      for (int64_t i = begin; i < end; ++i) {
        store(reinterpret_cast<const std::byte*>(&i), sizeof(i), context.output(0) + i * width,
              width, 1);
      }
    });
  };
}

}  // namespace plait::internal
