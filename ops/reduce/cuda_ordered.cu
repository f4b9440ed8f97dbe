// The reductions of a reproducible run, which add in the order of sum_order.h.
#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// The input is [outer, length, inner].
struct OrderedArguments {
  ReduceKernel reduction;
  int64_t skipped;
  int64_t length, inner, chunks, chunk_length, results;
  const std::byte* values;
  AnyRows output;
};

// Adds to `sum` the terms that one of a leaf's running sums takes.
template <class T>
__device__ float AddLane(const T* column, int64_t first, int64_t end, int64_t step, float sum) {
  for (int64_t i = first; i < end; i += kSumLanes) sum += Convert<float>(column[i * step]);
  return sum;
}

// A team has a thread for each running sum of a leaf. One thread folds an extreme, or leaves' sums.
template <class T>
__global__ void FoldInOrder(const __grid_constant__ OrderedArguments a) {
  ForEachTask(a.results, [&](int64_t result, bool active) {
    const int64_t chunk = result / a.inner % a.chunks;
    const int64_t matrix = result / a.inner / a.chunks;
    const T* column =
        reinterpret_cast<const T*>(a.values) + (matrix * a.length * a.inner + result % a.inner);
    const int64_t begin = chunk * a.chunk_length;
    const int64_t end = std::min(begin + a.chunk_length, a.length);
    const Fold fold = a.reduction.fold;
    double total = fold == Fold::kSum ? 0 : fold == Fold::kMax ? -kInfinity : kInfinity;
    if (blockDim.x > 1) {
      float leaf = AddLane(column, begin + threadIdx.x, end, a.inner, 0);
      for (int half = kSumLanes / 2; half > 0; half /= 2) {
        leaf += __shfl_xor_sync(kAllLanes, leaf, half);
      }
      total += leaf;
    }
    for (int64_t i = begin; blockDim.x == 1 && i < end; ++i) {
      const double next = Convert<float>(column[i * a.inner]);
      const bool stays = total != total || (fold == Fold::kMax ? total > next : total < next);
      total = fold == Fold::kSum ? total + next : stays ? total : next;
    }
    if (active && threadIdx.x == 0) {
      a.output.Write(result, static_cast<float>(total / a.reduction.divisor));
    }
  });
}

template <class T>
__global__ void AddToLanes(const __grid_constant__ OrderedArguments a) {
  ForEachItem(a.results, [&](int64_t result) {
    const int64_t lane = result / a.inner % kSumLanes;
    const int64_t matrix = result / a.inner / kSumLanes;
    const T* column =
        reinterpret_cast<const T*>(a.values) + (matrix * a.length * a.inner + result % a.inner);
    const int64_t first = (lane + kSumLeaf - a.skipped) % kSumLanes;
    a.output.Write(
        result, AddLane(column, first, a.length, a.inner, a.output.Read<float, 1>(result, 1)[0]));
  });
}

KernelFn LaunchOrdered(void (*kernel)(OrderedArguments), Grid grid, OrderedArguments given,
                       const Signature& signature) {
  given.length = signature.inputs[0].shape[1];
  given.inner = signature.inputs[0].shape[2];
  given.chunks = signature.outputs[0].shape[1];
  given.chunk_length = given.chunks == 1 ? given.length : given.reduction.chunk();
  given.results = signature.outputs[0].size();
  given.output = AnyRows(signature.outputs[0].dtype, 1);
  return [=](const Stream& stream) {
    OrderedArguments a = given;
    a.values = stream.input(0);
    a.output.Bind(stream.output(0));
    stream.Launch(kernel, grid, a);
  };
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ReduceKernel::InOrderForCuda(const Signature& signature) const {
  const int team = fold == Fold::kSum && !of_chunks ? kSumLanes : 1;
  const int teams = cuda::Grid().width / team;
  return cuda::LaunchOrdered(cuda::WithFloatType(signature.inputs[0].dtype,
                                                 []<class T>(T) { return &cuda::FoldInOrder<T>; }),
                             {CeilDiv(signature.outputs[0].size(), teams), team, teams},
                             {.reduction = *this}, signature);
}

cuda::KernelFn SumLanesKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  return cuda::LaunchOrdered(cuda::WithFloatType(signature.inputs[0].dtype,
                                                 []<class T>(T) { return &cuda::AddToLanes<T>; }),
                             cuda::GridFor(signature.outputs[0].size()), {.skipped = skipped},
                             signature);
}

}  // namespace plait::internal
