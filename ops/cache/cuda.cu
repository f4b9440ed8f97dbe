#include "plait/ops/cache/kernels.h"
#include "plait/runtime/cuda/elements.cuh"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct AppendArguments {
  AppendKernel kernel;
  int64_t count, held;  // These count the new rows, and the rows of this piece of the cache.
  int64_t row_size, from_step, to_step;
  Divisor by_row_size;
  Indexer<2> in_row;
  const std::byte* rows;
  const int64_t* length;
  std::byte* cache;
  DeviceError* device_error;
};

template <class Element>
__global__ void AppendRows(const __grid_constant__ AppendArguments a) {
  const int64_t length = *a.length;
  if (!a.kernel.Fits(length, a.count)) {
    if (blockIdx.x == 0 && threadIdx.x == 0) a.device_error->Raise(length);
    return;
  }
  ForEachItem(a.count * a.row_size, [&](int64_t item) {
    const int64_t i = item / a.by_row_size;
    const int64_t row = length + i - a.kernel.first_row;
    if (row < 0 || row >= a.held) return;
    const auto at = a.in_row(item - i * a.row_size);
    reinterpret_cast<Element*>(a.cache)[row * a.to_step + at[1]] =
        reinterpret_cast<const Element*>(a.rows)[i * a.from_step + at[0]];
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn AppendKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const Layout& rows = signature.inputs[1];
  const Layout& cache = signature.outputs[0];
  const int64_t count = rows.shape[0];
  const std::array row = {rows.Slice(0, 0, 1), cache.Slice(0, 0, 1)};
  setup.explain = [*this, count](int64_t length) { return ErrorMessage(length, count); };
  const cuda::AppendArguments arguments{*this,
                                        count,
                                        cache.shape[0],
                                        row[1].size(),
                                        rows.strides[0],
                                        cache.strides[0],
                                        cuda::Divisor(row[1].size()),
                                        cuda::Indexer<2>(row)};
  const auto kernel =
      cuda::WithBits(SizeOf(cache.dtype), []<class Bits>(Bits) { return &cuda::AppendRows<Bits>; });
  return [=](const cuda::Stream& stream) {
    cuda::AppendArguments a = arguments;
    a.rows = stream.input(1);
    a.length = stream.input<int64_t>(2);
    a.cache = stream.output(0);
    a.device_error = stream.device_error();
    stream.Launch(kernel, cuda::GridFor(std::max<int64_t>(a.count * a.row_size, 1)), a);
  };
}

}  // namespace plait::internal
