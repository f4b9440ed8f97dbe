#include <bit>

#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// A thread has this many packs in flight, and combines them before it adds them to its totals.
constexpr int64_t kReadsAtOnce = 8;
constexpr int kFoldThreads = 256;

// The input has shape [outer, length, inner], counted in packs. A team reduces one chunk of a strip
// of columns. Its threads form `lanes` rows of 2^column_bits columns.
struct ReduceArguments {
  Fold fold;
  double divisor;
  int column_bits;
  int lanes;
  int64_t length, inner, chunks, chunk_length, strips, tasks;
  Divisor by_chunks, by_strips;
  const std::byte* values;
  AnyRows results;
};

template <Fold kFold>
struct Combiner {
  template <class Value>
  __device__ Value operator()(Value a, Value b) const {
    if constexpr (kFold == Fold::kMax) return a > b || a != a ? a : b;
    if constexpr (kFold == Fold::kMin) return a < b || a != a ? a : b;
    return WrappingSum(a, b);
  }

  template <class Value>
  static __device__ Value Identity() {
    using Limits = std::numeric_limits<Value>;
    if (kFold == Fold::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
    return kFold == Fold::kSum ? 0 : Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }
};

// A pack's elements go either to one result each or all to the same result, as `kResults` says.
// Floats are added a few at a time in f32, and those sums are added in f64, so the error does not
// grow with the length.
template <class T, int kWidth, int kResults, Fold kFold>
__device__ void FoldChunk(const ReduceArguments& a, int64_t task, bool active) {
  using Value = std::conditional_t<std::is_integral_v<T>, int64_t, float>;
  using Total = std::conditional_t<std::is_integral_v<T> || kFold != Fold::kSum, Value, double>;
  const Combiner<kFold> combine;
  const int columns = 1 << a.column_bits;
  const int lane = static_cast<int>(threadIdx.x) >> a.column_bits;
  const int64_t result = task / a.by_strips;
  const int64_t matrix = result / a.by_chunks;
  const int64_t column = (task - result * a.strips) * columns + (threadIdx.x & (columns - 1));
  const int64_t begin = (result - matrix * a.chunks) * a.chunk_length;
  const bool has_column = active && column < a.inner;
  const auto* next =
      PacksAt<T, kWidth>(a.values) + ((matrix * a.length + begin + lane) * a.inner + column);
  const int64_t step = a.lanes * a.inner;

  auto totals = PackOf<kResults>([&](int) { return combine.template Identity<Total>(); });
  const auto take = [&]<int kReads>(std::array<Pack<T, kWidth>, kReads> packs) {
    PLAIT_UNROLLED
    for (int read = 0; read < kReads; ++read, next += step) packs[read] = *next;
    Pack<Value, kWidth> part = packs[0].template As<Value>();
    PLAIT_UNROLLED
    for (int read = 1; read < kReads; ++read) {
      const Pack<Value, kWidth> values = packs[read].template As<Value>();
      for (int k = 0; k < kWidth; ++k) part[k] = combine(part[k], values[k]);
    }
    if constexpr (kResults == 1) part[0] = FoldPack(part, combine);
    for (int k = 0; k < kResults; ++k) totals[k] = combine(totals[k], static_cast<Total>(part[k]));
  };
  int64_t left = has_column ? std::min(a.chunk_length, a.length - begin) - lane : 0;
  for (; left > (kReadsAtOnce - 1) * a.lanes; left -= kReadsAtOnce * a.lanes) {
    take.template operator()<kReadsAtOnce>({});
  }
  PLAIT_ROLLED
  for (; left > 0; left -= a.lanes) take.template operator()<1>({});

  // Each thread writes its slots only once, so one barrier for each level of the tree is enough.
  Total* own = Shared<Total>() + (threadIdx.y * blockDim.x + threadIdx.x);
  for (int half = a.lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
      for (int k = 0; k < kResults; ++k) own[int64_t{k} * kFoldThreads] = totals[k];
    }
    __syncthreads();
    if (lane >= half) continue;
    for (int k = 0; k < kResults; ++k) {
      totals[k] = combine(totals[k], own[k * kFoldThreads + half * columns]);
    }
  }
  __syncthreads();
  if (!has_column || lane != 0) return;
  if (std::is_same_v<Total, double> && a.divisor != 1) {
    for (int k = 0; k < kResults; ++k) totals[k] /= a.divisor;
  }
  constexpr int kEach = std::min(kResults, AnyRows::kPacked);
  PLAIT_UNROLLED
  for (int first = 0; first < kResults; first += kEach) {
    a.results.Write((result * a.inner + column) * kResults + first, kEach,
                    PackOf<kEach>([&](int k) { return static_cast<Value>(totals[first + k]); }));
  }
}

template <class T, int kWidth, int kResults>
__global__ void __launch_bounds__(kFoldThreads, 2)
    FoldChunks(const __grid_constant__ ReduceArguments a) {
  ForEachTask(a.tasks, [&](int64_t task, bool active) {
    if (a.fold == Fold::kSum) return FoldChunk<T, kWidth, kResults, Fold::kSum>(a, task, active);
    if (a.fold == Fold::kMax) return FoldChunk<T, kWidth, kResults, Fold::kMax>(a, task, active);
    FoldChunk<T, kWidth, kResults, Fold::kMin>(a, task, active);
  });
}

template <class T>
KernelFn ReduceAs(const ReduceKernel& reduction, const Layout& in, const Layout& out) {
  constexpr int kWidth = kVectorBytes / sizeof(T);

  ReduceArguments a{.fold = reduction.fold,
                    .divisor = reduction.divisor,
                    .length = in.shape[1],
                    .inner = in.shape[2],
                    .chunks = out.shape[1],
                    .results = AnyRows(out)};
  auto kernel = FoldChunks<T, 1, 1>;
  int64_t results = 1;
  if (in.offset % kWidth == 0 && a.inner % kWidth == 0) {
    kernel = FoldChunks<T, kWidth, kWidth>;
    a.inner /= results = kWidth;
  } else if (in.offset % kWidth == 0 && a.inner == 1 && a.length % kWidth == 0) {
    kernel = FoldChunks<T, kWidth, 1>;
    a.length /= kWidth;
  }

  const auto fitting = [](int64_t wanted, int most) {
    return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(wanted, most)));
  };
  const int columns = fitting(a.inner, kWarp);
  a.column_bits = std::countr_zero<unsigned>(columns);
  a.chunk_length = CeilDiv(a.length, a.chunks);
  a.by_chunks = Divisor(a.chunks);
  a.by_strips = Divisor(a.strips = CeilDiv(a.inner, columns));
  a.tasks = in.shape[0] * a.chunks * a.strips;
  // More lanes take longer to combine, so each thread does several iterations if there is enough
  // work to fill the GPU. A team still reads whole sectors.
  const int64_t iterations = a.tasks * columns * a.chunk_length > (4 << 20) ? 4 : 1;
  const int64_t lanes = std::max<int64_t>(a.chunk_length / (iterations * kReadsAtOnce),
                                          std::min<int64_t>(a.chunk_length, 2 / columns));
  a.lanes = fitting(lanes, kFoldThreads / columns);

  const int team = columns * a.lanes;
  const Grid grid{CeilDiv(a.tasks, kFoldThreads / team), team, kFoldThreads / team,
                  kFoldThreads * results * int64_t{sizeof(double)}};
  return [=](const Stream& stream) {
    ReduceArguments bound = a;
    bound.values = stream.input(0);
    bound.results.Bind(stream.output(0));
    stream.Launch(kernel, grid, bound);
  };
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ReduceKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) const {
  const Layout& in = signature.inputs[0];
  if (signature.reproducible && IsFloat(in.dtype)) return InOrderForCuda(signature);
  const auto as = [&]<class T>(T) { return cuda::ReduceAs<T>(*this, in, signature.outputs[0]); };
  return IsFloat(in.dtype) ? cuda::WithFloatType(in.dtype, as) : as(int64_t());
}

}  // namespace plait::internal
