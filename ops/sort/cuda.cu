// A merge sort, in which each launch doubles the sorted runs. A run keeps only as many indices as
// the result has.
#include <utility>

#include "plait/ops/sort/kernels.h"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct ArgsortArguments {
  ArgsortKernel kernel;
  int64_t elements;
  const std::byte* x;
  int64_t run;  // Runs of 1 are not stored.
  const int64_t* from;
  int64_t* to;
  int64_t to_stride;
};

// An index's place in the merged run is its own, plus that which it would have in the other run.
template <class T>
__global__ void MergeIndices(const __grid_constant__ ArgsortArguments a) {
  const ArgsortKernel& sort = a.kernel;
  ForEachItem(a.elements, [&](int64_t item) {
    const int64_t row = item / sort.length;
    const int64_t start = row * sort.length;
    const int64_t i = item - start;
    const int64_t place = i & (a.run - 1);
    if (place >= sort.count) return;
    const auto index = [&](int64_t at) { return a.run == 1 ? at : a.from[start + at]; };
    const int64_t own = index(i);
    const int64_t other = (i ^ a.run) & -a.run;
    int64_t low = 0;
    int64_t high = std::min(std::min(a.run, sort.count), sort.length - other);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (sort.Precedes(reinterpret_cast<const T*>(a.x) + start, index(other + middle), own)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (place + low < sort.count) a.to[row * a.to_stride + (i & ~a.run) + low] = own;
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ArgsortKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const int64_t elements = signature.inputs[0].size();
  const auto merge =
      IsFloat(signature.inputs[0].dtype) ? cuda::MergeIndices<float> : cuda::MergeIndices<int64_t>;
  setup.NeedScratch(2 * elements * int64_t{sizeof(int64_t)});
  return [*this, elements, merge](const cuda::Stream& stream) {
    auto* from = stream.scratch<int64_t>();
    int64_t* to = from + elements;
    const auto launch = [&](int64_t run, int64_t* result, int64_t stride) {
      stream.Launch(merge, cuda::GridFor(elements),
                    {*this, elements, stream.input(0), run, from, result, stride});
    };
    int64_t run = 1;
    for (; 2 * run < length; run *= 2, std::swap(from, to)) launch(run, to, length);
    launch(run, stream.output<int64_t>(0), count);
  };
}

}  // namespace plait::internal
