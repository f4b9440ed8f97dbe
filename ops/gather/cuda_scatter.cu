// Scatter, and the gradient of gather. A stable merge sort groups the positions of the ids by their
// row. Each element of the result is then one thread's work, in the order of the ids.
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

struct ScatterArguments {
  Lookups lookups;
  Occurrence* sorted;
  Occurrence* spare;
  int64_t run;
  int64_t* starts;  // The occurrences of row r are those from starts[r] up to starts[r + 1].
  const std::byte* rows;
  std::byte* result;
  bool is_f32;  // If this is false, a gradient has the dtype of the rows.
  bool accumulates;
  const std::byte* table;
  ScatterKernel scatter;
};

__global__ void SortRuns(const __grid_constant__ ScatterArguments a) {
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
__global__ void MergeRuns(const __grid_constant__ ScatterArguments a) {
  ForEachItem(a.lookups.count,
              [&](int64_t i) { MergeOne<Index>(a.sorted, a.spare, a.lookups.count, a.run, i); });
}

template <class Index>
__global__ void FindStarts(const __grid_constant__ ScatterArguments a) {
  ForEachItem(a.lookups.rows + 1, [&](int64_t row) {
    a.starts[row] = CountBelow<Index>(a.sorted, a.lookups.count, a.run, row);
  });
}

template <class T, int kWidth>
__global__ void SumOccurrences(const __grid_constant__ ScatterArguments a) {
  const Lookups& l = a.lookups;
  ForEachItem(l.outer * l.rows * l.inner, [&](int64_t item) {
    const int64_t target = item / l.by_inner;
    const int64_t matrix = target / l.by_rows;
    const int64_t row = target - matrix * l.rows;
    const auto* dy = PacksAt<T, kWidth>(a.rows) + ((matrix * l.count - target) * l.inner + item);
    auto sums = a.accumulates ? PacksAt<float, kWidth>(a.result)[item] : Pack<float, kWidth>{};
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
      PacksAt<float, kWidth>(a.result)[item] = sums;
    } else {
      PacksAt<T, kWidth>(a.result)[item] = sums.template As<T>();
    }
  });
}

template <class T>
__global__ void CombineOccurrences(const __grid_constant__ ScatterArguments a) {
  const Lookups& l = a.lookups;
  ForEachItem(l.outer * l.rows * l.inner, [&](int64_t item) {
    const int64_t target = item / l.by_inner;
    const int64_t matrix = target / l.by_rows;
    const int64_t row = target - matrix * l.rows;
    const T* fresh =
        reinterpret_cast<const T*>(a.rows) + ((matrix * l.count - target) * l.inner + item);
    T value = reinterpret_cast<const T*>(a.table)[item];
    PLAIT_ROLLED
    for (int64_t next = a.starts[row]; next < a.starts[row + 1]; ++next) {
      value = a.scatter.Combined(value, fresh[a.sorted[next].position * l.inner]);
    }
    reinterpret_cast<T*>(a.result)[item] = value;
  });
}

// Sorts the ids, and then runs `kernel`. The rows are the launch's input `rows`.
KernelFn WithSortedIds(void (*kernel)(ScatterArguments), const ScatterArguments& given, int rows,
                       Setup& setup) {
  const Lookups& l = given.lookups;
  const int64_t list_bytes = l.count * int64_t{sizeof(Occurrence)};
  setup.explain = [piece = l.piece](int64_t id) { return piece.ErrorMessage(id); };
  setup.NeedScratch(2 * list_bytes + (l.rows + 1) * int64_t{sizeof(int64_t)});
  return [=](const Stream& stream) {
    ScatterArguments a = given;
    a.lookups.Bind(stream);
    a.sorted = stream.scratch<Occurrence>();
    a.spare = stream.scratch<Occurrence>(list_bytes);
    a.starts = stream.scratch<int64_t>(2 * list_bytes);
    a.table = stream.input(0);
    a.rows = stream.input(rows);
    a.result = stream.output(0);
    stream.Launch(SortRuns,
                  {.blocks = CeilDiv(l.count, kSortedRun),
                   .shared_bytes = sizeof(Occurrence) * 2 * kSortedRun},
                  a);
    const bool few = l.count < (1 << 29);  // A search is then quicker in 32 bits.
    for (a.run = kSortedRun; a.run < l.count; a.run *= 2) {
      stream.Launch(few ? MergeRuns<int> : MergeRuns<int64_t>, GridFor(l.count), a);
      std::swap(a.sorted, a.spare);
    }
    stream.Launch(few ? FindStarts<int> : FindStarts<int64_t>, GridFor(l.rows + 1), a);
    stream.Launch(kernel, GridFor(l.outer * l.rows * l.inner), a);
  };
}

}  // namespace
}  // namespace cuda

cuda::KernelFn GatherGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const Layout& dy = signature.inputs[0];
  const Layout& sums = signature.outputs[0];
  const int64_t width = cuda::kVectorBytes / SizeOf(dy.dtype);
  const bool packed = (dy.shape[2] | dy.offset | sums.offset) % width == 0;
  return cuda::WithSortedIds(PLAIT_FLOAT_KERNEL(dy.dtype, packed, cuda::SumOccurrences),
                             {.lookups = {*this, sums, signature.inputs[1], packed ? width : 1},
                              .is_f32 = sums.dtype == DType::kF32,
                              .accumulates = accumulates},
                             0, setup);
}

cuda::KernelFn ScatterKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  return cuda::WithSortedIds(
      IsFloat(dtype) ? cuda::CombineOccurrences<float> : cuda::CombineOccurrences<int64_t>,
      {.lookups = {*this, signature.outputs[0], signature.inputs[1], 1}, .scatter = *this}, 2,
      setup);
}

}  // namespace plait::internal
