#include "plait/ops/cache/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {

KernelFn AppendKernel::ForCpu(const Signature& signature) const {
  const Layout& rows = signature.inputs[1];
  const Layout& cache = signature.outputs[0];
  const int64_t count = rows.shape[0];
  const int64_t held = cache.shape[0];
  const int64_t from_step = rows.strides[0] * SizeOf(rows.dtype);
  const int64_t to_step = cache.strides[0] * SizeOf(cache.dtype);
  const cpu::StridedCopy copy_row(rows.Slice(0, 0, 1), cache.Slice(0, 0, 1));
  return [=, *this](const KernelContext& context) {
    const int64_t length = *context.input<int64_t>(2);
    if (!Fits(length, count)) return context.Fail(BadInput(ErrorMessage(length, count)));
    context.ParallelFor(
        count, GrainFor(copy_row.size()), [&](int64_t begin, int64_t end, int /*lane*/) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t row = length + i - first_row;
            if (row < 0 || row >= held) continue;
            copy_row(context.input(1) + i * from_step, context.output(0) + row * to_step);
          }
        });
  };
}

}  // namespace plait::internal
