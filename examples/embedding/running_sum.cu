// This is the CUDA kernel of custom_operator.cc. docs/embedding.md says how to build it.
#include "plait/runtime/cuda/threads.cuh"

namespace cuda = plait::internal::cuda;

namespace {

struct Rows {
  const float* x;
  float* y;
  int64_t count;
  int64_t length;
  bool reverse;
};

// A thread takes a whole row, which is simple but slow.
__global__ void SumRows(const Rows rows) {
  cuda::ForEachItem(rows.count, [&](int64_t row) {
    float total = 0;
    for (int64_t i = 0; i < rows.length; ++i) {
      const int64_t at = row * rows.length + (rows.reverse ? rows.length - 1 - i : i);
      rows.y[at] = total += rows.x[at];
    }
  });
}

}  // namespace

cuda::KernelFn RunningSumOnGpu(const plait::internal::Signature& signature, bool reverse) {
  const int64_t length = signature.inputs[0].shape.back();
  return [=, count = signature.inputs[0].size() / length](const cuda::Stream& stream) {
    stream.Launch(SumRows, cuda::GridFor(count),
                  {stream.input<float>(0), stream.output<float>(0), count, length, reverse});
  };
}
