// The gradient of gather. A stable merge sort groups the positions of the ids by their row.
// Each element of the table's gradient is then one thread's sum, in the order of the ids.
#include <utility>

#include "plait/ops/gather/lookups.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct alignas(kVectorBytes) Occurrence {
  int64_t row;
  int64_t position;
};

// One block sorts this many occurrences in shared memory.
constexpr int kSortedRun = 512;

// `most` is a power of two, and at least `count`.
template <class Index>
__device__ Index CountBelow(const Occurrence* sorted, Index count, Index most, int64_t row) {
  Index below = 0;
  PLAIT_ROLLED
  for (Index step = most; step > 0; step >>= 1) {
    if (below + step <= count && sorted[below + step - 1].row < row) below += step;
  }
  return below;
}

// Moves one item to its place in the merge of its sorted run with the neighbouring one. The length
// of a run is a power of two.
template <class Index>
__device__ void MergeOne(const Occurrence* from, Occurrence* to, Index count, Index run, Index i) {
  const Index other = (i ^ run) & -run;
  const Index others = other < count ? std::min(run, count - other) : 0;
  const Occurrence own = from[i];
  // Among equal rows, the earlier run comes first.
  const int64_t limit = own.row + (other < i ? 1 : 0);
  to[(i & ~run) + CountBelow(from + other, others, run, limit)] = own;
}

struct GatherGradArguments {
  Lookups lookups;
  Occurrence* sorted;
  Occurrence* spare;
  int64_t run;
  int64_t* starts;  // The occurrences of row r are those from starts[r] up to starts[r + 1].
  const std::byte* dy;
  std::byte* sums;
  bool is_f32;  // If this is false, the sums have the dtype of dy.
};

__global__ void SortRuns(const __grid_constant__ GatherGradArguments a) {
  ForEachTask(CeilDiv(a.lookups.count, kSortedRun), [&](int64_t task, bool /*active*/) {
    const int64_t first = task * kSortedRun;
    const auto count = static_cast<int>(std::min<int64_t>(a.lookups.count - first, kSortedRun));
    int from = 0;
    auto* halves = Shared<Occurrence>();
    ForEachInTeam(count, [&](int64_t i) { halves[i] = {a.lookups.RowOf(first + i), first + i}; });
    for (int run = 1; true; run *= 2, from ^= kSortedRun) {
      __syncthreads();
      if (run >= count) break;
      ForEachInTeam(count, [&](int i) {
        MergeOne(halves + from, halves + (from ^ kSortedRun), count, run, i);
      });
    }
    // No barrier follows, because each thread reads only the elements that it writes first in the
    // next task.
    ForEachInTeam(count, [&](int64_t i) { a.sorted[first + i] = halves[from + i]; });
  });
}

template <class Index>
__global__ void MergeRuns(const __grid_constant__ GatherGradArguments a) {
  ForEachItem(a.lookups.count,
              [&](int64_t i) { MergeOne<Index>(a.sorted, a.spare, a.lookups.count, a.run, i); });
}

template <class Index>
__global__ void FindStarts(const __grid_constant__ GatherGradArguments a) {
  ForEachItem(a.lookups.rows + 1, [&](int64_t row) {
    a.starts[row] = CountBelow<Index>(a.sorted, a.lookups.count, a.run, row);
  });
}

template <class T, int kWidth>
__global__ void SumOccurrences(const __grid_constant__ GatherGradArguments a) {
  const Lookups& l = a.lookups;
  ForEachItem(l.outer * l.rows * l.inner, [&](int64_t item) {
    const int64_t target = item / l.by_inner;
    const int64_t matrix = target / l.by_rows;
    const int64_t row = target - matrix * l.rows;
    const auto* dy = PacksAt<T, kWidth>(a.dy) + ((matrix * l.count - target) * l.inner + item);
    Pack<float, kWidth> sums{};
    const auto take = [&]<int kReads>(int64_t next, std::array<Pack<T, kWidth>, kReads> packs) {
      for (auto& pack : packs) pack = dy[a.sorted[next++].position * l.inner];
      for (const auto& pack : packs) {
        const Pack<float, kWidth> terms = pack.template As<float>();
        for (int k = 0; k < kWidth; ++k) sums[k] += terms[k];
      }
    };
    // An id that repeats often, such as that of padding, has several reads in flight.
    constexpr int kReadsInFlight = 8;
    const int64_t end = a.starts[row + 1];
    int64_t next = a.starts[row];
    for (; next + kReadsInFlight <= end; next += kReadsInFlight) {
      take.template operator()<kReadsInFlight>(next, {});
    }
    PLAIT_ROLLED
    for (; next < end; ++next) take.template operator()<1>(next, {});
    if (a.is_f32) {
      PacksAt<float, kWidth>(a.sums)[item] = sums;
    } else {
      PacksAt<T, kWidth>(a.sums)[item] = sums.template As<T>();
    }
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn GatherGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const Layout& dy = signature.inputs[0];
  const Layout& sums = signature.outputs[0];
  const int64_t width = cuda::kVectorBytes / SizeOf(dy.dtype);
  const bool packed = (dy.shape[2] | dy.offset | sums.offset) % width == 0;
  const cuda::Lookups lookups(*this, sums, signature.inputs[1], packed ? width : 1);
  const auto kernel = PLAIT_FLOAT_KERNEL(dy.dtype, packed, cuda::SumOccurrences);
  const int64_t list_bytes = lookups.count * int64_t{sizeof(cuda::Occurrence)};
  setup.explain = [*this](int64_t id) { return ErrorMessage(id); };
  setup.NeedScratch(2 * list_bytes + (lookups.rows + 1) * int64_t{sizeof(int64_t)});
  return [=, is_f32 = sums.dtype == DType::kF32](const cuda::Stream& stream) {
    cuda::GatherGradArguments a{lookups,
                                stream.scratch<cuda::Occurrence>(),
                                stream.scratch<cuda::Occurrence>(list_bytes),
                                cuda::kSortedRun,
                                stream.scratch<int64_t>(2 * list_bytes),
                                stream.input(0),
                                stream.output(0),
                                is_f32};
    a.lookups.Bind(stream);
    stream.Launch(cuda::SortRuns,
                  {.blocks = CeilDiv(lookups.count, cuda::kSortedRun),
                   .shared_bytes = sizeof(cuda::Occurrence) * 2 * cuda::kSortedRun},
                  a);
    const bool few = lookups.count < (1 << 29);  // A search is then quicker in 32 bits.
    for (; a.run < lookups.count; a.run *= 2) {
      stream.Launch(few ? cuda::MergeRuns<int> : cuda::MergeRuns<int64_t>,
                    cuda::GridFor(lookups.count), a);
      std::swap(a.sorted, a.spare);
    }
    stream.Launch(few ? cuda::FindStarts<int> : cuda::FindStarts<int64_t>,
                  cuda::GridFor(lookups.rows + 1), a);
    stream.Launch(kernel, cuda::GridFor(lookups.outer * lookups.rows * lookups.inner), a);
  };
}

}  // namespace plait::internal
