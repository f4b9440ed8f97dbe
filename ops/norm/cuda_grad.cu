// The backward pass of rms_norm and layer_norm.
#include <utility>

#include "plait/ops/norm/kernels.h"
#include "plait/ops/norm/weights.cuh"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// An output that is not wanted is null.
struct NormGradArguments {
  Rows rows;
  float gamma_offset;
  int chunk_rows;
  int64_t chunks;
  // Each team has this many sums in shared memory. If it has none, it accumulates in the outputs.
  int shared_sums;
  const std::byte* x;
  const std::byte* dy;
  NormWeights gamma;
  const float* rstd;
  const float* mean;
  std::byte* dx;
  float* dgamma;
  float* dbeta;
  bool resumes;  // Only a reproducible run resumes, and it takes no packs.
};

// Accumulates the column sums of one chunk. Each thread adds to its own columns, row after row,
// which fixes the order.
template <int kWidth>
class ColumnSums {
 public:
  using Index = PackIndex<kWidth>;

  // The sums are allocated from `shared_sums`, unless that is null.
  __device__ ColumnSums(float* all, int64_t offset, Index packs, bool resumes,
                        float*& shared_sums) {
    if (all == nullptr) return;
    sums_ = PacksAt<float, kPart>(shared_sums == nullptr
                                      ? all + offset
                                      : std::exchange(shared_sums, shared_sums + packs * kWidth));
    ForEachInTeam(packs, [&](Index i) {
      const auto start = resumes ? PacksAt<float, kWidth>(all, offset)[i] : Pack<float, kWidth>{};
      for (int part = 0; part < kParts; ++part) {
        At(i, part) = PackOf<kPart>([&](int k) { return start[part * kPart + k]; });
      }
    });
  }

  template <class Term>
  __device__ void Add(Index i, const Term& term) {
    if (sums_ == nullptr) return;
    for (int part = 0; part < kParts; ++part) {
      const Pack<float, kPart> before = At(i, part);
      At(i, part) = PackOf<kPart>([&](int k) { return term(part * kPart + k, before[k]); });
    }
  }

  __device__ void Save(float* all, int64_t offset, Index packs) const {
    if (all == nullptr) return;
    ForEachInTeam(packs, [&](Index i) {
      std::array<Pack<float, kPart>, kParts> sums;
      for (int part = 0; part < kParts; ++part) sums[part] = At(i, part);
      PacksAt<float, kWidth>(all, offset)[i] =
          PackOf<kWidth>([&](int k) { return sums[k / kPart][k % kPart]; });
    });
  }

 private:
  static constexpr int kPart = std::min<int>(kWidth, kVectorBytes / sizeof(float));
  static constexpr int kParts = kWidth / kPart;

  // Alternate groups of four threads swap their two parts, which avoids bank conflicts.
  __device__ Pack<float, kPart>& At(Index i, int part) const {
    return sums_[i * kParts + (part ^ static_cast<int>(threadIdx.x / 4 % kParts))];
  }

  Pack<float, kPart>* sums_ = nullptr;
};

// With n the normalised row and g = dy gamma: dx = rstd (g - mean(g) - n mean(g n)), where
// rms_norm lacks the mean(g). dgamma sums dy n over the rows, and dbeta sums dy.
template <class T, int kWidth>
__device__ void DifferentiateNorm(const NormGradArguments& a, int64_t row, PackIndex<kWidth> packs,
                                  ColumnSums<kWidth>& dgamma, ColumnSums<kWidth>& dbeta) {
  using Index = PackIndex<kWidth>;
  using Floats = Pack<float, kWidth>;
  const auto starts = a.rows.starts(row);
  const float rstd = a.rstd[row];
  const float mean = a.mean == nullptr ? 0 : a.mean[row];
  const auto read = [&](Index i) {
    return std::array{Load(PacksAt<T, kWidth>(a.x, starts[0]) + i),
                      Load(PacksAt<T, kWidth>(a.dy, starts[1]) + i)};
  };
  const auto decode = [&](Index /*i*/, const auto& both) {
    const Floats x = both[0].template As<float>();
    return std::array{PackOf<kWidth>([&](int k) { return (x[k] - mean) * rstd; }),
                      both[1].template As<float>()};
  };
  const auto scale = [&](Index i, Floats& dy) {
    const Floats gamma = a.gamma.At<T, kWidth>(i);
    for (int k = 0; k < kWidth; ++k) dy[k] *= gamma[k] + a.gamma_offset;
  };

  WithRowShare<kWidth>(a.rows, packs, read, decode, [&](auto share) {
    float dot = 0;
    float total = 0;
    share.ForEach([&](Index i, std::array<Floats, 2>& both) {
      dgamma.Add(i, [&](int k, float sum) { return fmaf(both[1][k], both[0][k], sum); });
      dbeta.Add(i, [&](int k, float sum) { return both[1][k] + sum; });
      scale(i, both[1]);
      dot += Dot(both[1], both[0]);
      total += FoldPack(both[1], Plus());
    });
    if (a.dx == nullptr) return;

    const float each = Reciprocal(static_cast<float>(a.rows.length));
    const float projection = FoldTeam(dot, Plus()) * each;
    const float shift = a.mean == nullptr ? 0 : FoldTeam(total, Plus()) * each;
    auto* dx = PacksAt<T, kWidth>(a.dx, row * a.rows.length);
    share.ForEach([&](Index i, std::array<Floats, 2>& both) {
      if (!share.kHeld) scale(i, both[1]);
      const auto element = [&](int k) {
        return rstd * fmaf(-both[0][k], projection, both[1][k] - shift);
      };
      Store(dx + i, PackOf<kWidth>(element).template As<T>());
    });
  });
}

// Prefetches a row into the L2 cache. A team handles its rows one after another, and there are too
// few teams to hide the memory latency otherwise.
template <class T>
__device__ void PrefetchRow(const NormGradArguments& a, int64_t row) {
  constexpr int64_t kLine = 128 / sizeof(T);
  const auto starts = a.rows.starts(row);
  const auto lines = static_cast<int>(std::min<int64_t>(a.rows.length / kLine, kRowThreads));
  ForEachInTeam(lines, [&](int line) {
    PrefetchToL2(PacksAt<T, 1>(a.x, starts[0] + line * kLine));
    PrefetchToL2(PacksAt<T, 1>(a.dy, starts[1] + line * kLine));
  });
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kRowThreads, 1)
    NormGradRows(const __grid_constant__ NormGradArguments a) {
  ForEachTask(a.chunks, [&](int64_t chunk, bool active) {
    const auto packs = static_cast<PackIndex<kWidth>>(active ? a.rows.length / kWidth : 0);
    float* shared_sums =
        a.shared_sums == 0
            ? nullptr
            : Shared<float>() + (kTeamBytes / sizeof(float) + size_t{threadIdx.y} * a.shared_sums);
    ColumnSums<kWidth> dgamma(a.dgamma, chunk * a.rows.length, packs, kWidth == 1 && a.resumes,
                              shared_sums);
    ColumnSums<kWidth> dbeta(a.dbeta, chunk * a.rows.length, packs, kWidth == 1 && a.resumes,
                             shared_sums);
    const int64_t first = chunk * a.chunk_rows;
    const auto rows = static_cast<int>(std::min<int64_t>(a.rows.count - first, a.chunk_rows));
    for (int i = 0; i < a.chunk_rows; ++i) {
      if (i + 1 < rows) PrefetchRow<T>(a, first + i + 1);
      DifferentiateNorm<T>(a, i < rows ? first + i : 0, i < rows ? packs : 0, dgamma, dbeta);
    }
    dgamma.Save(a.dgamma, chunk * a.rows.length, packs);
    dbeta.Save(a.dbeta, chunk * a.rows.length, packs);
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn NormGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  std::array<bool, 3> wanted{};
  for (int i = 0; i < Count(wanted); ++i) wanted[i] = signature.outputs[i].size() > 0;
  const int64_t sums =
      signature.inputs[0].shape.back() * ((wanted[1] ? 1 : 0) + (wanted[2] ? 1 : 0));
  const int64_t task_rows = sums > 0 ? chunk_rows : 1;
  const cuda::RowPlan plan(signature, setup.gpu,
                           {.inputs = {0, 1},
                            .shared_bytes = sums * SizeOf(DType::kF32),
                            .task_rows = task_rows,
                            .sm_margin = setup.gpu.options.backward_sm_margin});
  const auto kernel = PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::NormGradRows);
  return [*this, plan, kernel, wanted, task_rows,
          shared_sums = plan.has_room() ? static_cast<int>(sums) : 0,
          is_f32 = signature.inputs[2].dtype == DType::kF32](const cuda::Stream& stream) {
    stream.Launch(kernel, plan.grid(),
                  {plan.rows(),
                   gamma_offset,
                   static_cast<int>(task_rows),
                   CeilDiv(plan.rows().count, task_rows),
                   shared_sums,
                   stream.input(0),
                   stream.input(1),
                   {stream.input(2), is_f32},
                   stream.input<float>(3),
                   centered ? stream.input<float>(4) : nullptr,
                   wanted[0] ? stream.output(0) : nullptr,
                   wanted[1] ? stream.output<float>(1) : nullptr,
                   wanted[2] ? stream.output<float>(2) : nullptr,
                   resumes});
  };
}

}  // namespace plait::internal
