#include <algorithm>
#include <numeric>

#include "plait/ops/sort/kernels.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {
namespace {

// The result serves as a heap of the best indices so far.
template <class T>
KernelFn SortRows(const ArgsortKernel& kernel, int64_t rows) {
  return [=](const KernelContext& context) {
    context.ParallelFor(rows, GrainFor(8 * kernel.length), [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = context.input<T>(0) + row * kernel.length;
        int64_t* first = context.output<int64_t>(0) + row * kernel.count;
        int64_t* last = first + kernel.count;
        const auto precedes = [&](int64_t i, int64_t j) { return kernel.Precedes(x, i, j); };
        std::iota(first, last, 0);
        std::make_heap(first, last, precedes);
        for (int64_t i = kernel.count; i < kernel.length; ++i) {
          if (!precedes(i, *first)) continue;
          std::pop_heap(first, last, precedes);
          last[-1] = i;
          std::push_heap(first, last, precedes);
        }
        std::sort(first, last, precedes);
      }
    });
  };
}

}  // namespace

KernelFn ArgsortKernel::ForCpu(const Signature& signature) const {
  const int64_t rows = signature.outputs[0].size() / count;
  return (IsFloat(signature.inputs[0].dtype) ? SortRows<float> : SortRows<int64_t>)(*this, rows);
}

}  // namespace plait::internal
