#include <utility>

#include "plait/ops/norm/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// gamma or beta, which is of the rows' type or else f32.
struct NormWeights {
  template <class T, int kWidth>
  __device__ Pack<float, kWidth> At(PackIndex<kWidth> i) const {
    if (kIsHalf<T> && !wide) return Load(PacksAt<T, kWidth>(first) + i).template As<float>();
    return PacksAt<float, kWidth>(first)[i];
  }

  const std::byte* first;
  bool wide;
};

// rms_norm has no `beta` or `mean`. `sum` is null if nothing else reads the sum of the terms.
struct NormArguments {
  Rows rows;
  float eps;
  float gamma_offset;
  int addends;
  std::array<const std::byte*, 1 + NormKernel::kMaxAddends> terms;
  NormWeights gamma;
  NormWeights beta;
  std::byte* y;
  float* rstd;
  float* mean;
  std::byte* sum;
};

// It rounds after each addition, as separate kernels would.
template <class T, int kWidth>
__device__ Pack<T, kWidth> AddRounded(const Pack<T, kWidth>& a, const Pack<T, kWidth>& b) {
  const Pack<float, kWidth> left = a.template As<float>();
  const Pack<float, kWidth> right = b.template As<float>();
  return PackOf<kWidth>([&](int k) { return left[k] + right[k]; }).template As<T>();
}

template <class T, int kWidth, class Share>
__device__ void Normalise(const NormArguments& a, int64_t row, bool real, float origin,
                          Share& share) {
  using Floats = Pack<float, kWidth>;
  const auto length = static_cast<float>(a.rows.length);
  const auto less = [](const Floats& x, float shift) {
    return PackOf<kWidth>([&](int k) { return x[k] - shift; });
  };
  float mean = 0;
  if (a.mean != nullptr) {
    mean = origin +
           share.Sum([&](const Floats& x) { return FoldPack(less(x, origin), Plus()); }) / length;
  }
  const float squares = share.Sum([&](Floats& x) {
    x = less(x, mean);
    return Dot(x, x);
  });
  const float rstd = 1 / sqrtf(squares / length + a.eps);
  if (real && threadIdx.x == 0) {
    a.rstd[row] = rstd;
    if (a.mean != nullptr) a.mean[row] = mean;
  }

  auto* y = PacksAt<T, kWidth>(a.y, row * a.rows.length);
  share.ForEach([&](PackIndex<kWidth> i, Floats& x) {
    if (!Share::kHeld) x = less(x, mean);
    const Floats gamma = a.gamma.At<T, kWidth>(i);
    Floats scaled =
        PackOf<kWidth>([&](int k) { return x[k] * rstd * (gamma[k] + a.gamma_offset); });
    if (a.mean != nullptr) {
      const Floats beta = a.beta.At<T, kWidth>(i);
      for (int k = 0; k < kWidth; ++k) scaled[k] += beta[k];
    }
    Store(y + i, scaled.template As<T>());
  });
}

// The registers have room for 64 bytes of each term of a sum.
constexpr int NormHeldElements(int64_t element_bytes, bool adds) {
  return adds ? static_cast<int>(64 / element_bytes) : kHeldElements;
}

template <class T, int kWidth, bool kAdds>
__global__ void __launch_bounds__(kRowThreads, kAdds ? 1 : 2)
    NormRows(const __grid_constant__ NormArguments a) {
  using Index = PackIndex<kWidth>;
  ForEachTask(a.rows.count, [&](int64_t row, bool real) {
    const auto starts = a.rows.starts(row);
    const auto read = [&]<int kCount>(Index i, Pack<T, kCount> /*kind*/) {
      std::array<Pack<T, kCount>, kAdds ? 1 + NormKernel::kMaxAddends : 1> terms{};
      PLAIT_UNROLLED
      for (int t = 0; t < Count(terms); ++t) {
        if (t <= 1 || t <= a.addends) {
          terms[t] = Load(PacksAt<T, kCount>(a.terms[t], starts[t]) + i);
        }
      }
      return terms;
    };
    const auto add = [&](const auto& terms) {
      auto total = terms[0];
      if constexpr (kAdds) {
        total = AddRounded(total, terms[1]);
        if (a.addends > 1) total = AddRounded(total, terms[2]);
      }
      return total;
    };
    const auto packs = static_cast<Index>(real ? a.rows.length / kWidth : 0);
    // Measured from the first element, a large offset costs no accuracy and a constant row is
    // exact.
    const float origin =
        a.mean == nullptr || packs == 0 ? 0 : Convert<float>(add(read(0, Pack<T, 1>()))[0]);
    const auto read_pack = [&](Index i) { return read(i, Pack<T, kWidth>()); };
    const auto decode = [&](Index i, const auto& terms) {
      const Pack<T, kWidth> total = add(terms);
      if (kAdds && a.sum != nullptr) {
        Store(PacksAt<T, kWidth>(a.sum, row * a.rows.length) + i, total);
      }
      return total.template As<float>();
    };
    WithRowShare<kWidth, NormHeldElements(sizeof(T), kAdds)>(
        a.rows, packs, read_pack, decode,
        [&](auto share) { Normalise<T, kWidth>(a, row, real, origin, share); });
  });
}

// An output that is not wanted is null.
struct NormGradArguments {
  Rows rows;
  float gamma_offset;
  int chunk_rows;
  int64_t chunks;
  int room;  // How many sums each team has in shared memory. If none, it adds in the outputs.
  const std::byte* x;
  const std::byte* dy;
  NormWeights gamma;
  const float* rstd;
  const float* mean;
  std::byte* dx;
  float* dgamma;
  float* dbeta;
};

// The sums of one chunk's columns. A thread adds to its own, row after row, which fixes the order.
template <int kWidth>
class ColumnSums {
 public:
  using Index = PackIndex<kWidth>;

  // It takes its place from `room`, unless that is null.
  __device__ ColumnSums(float* all, int64_t offset, Index packs, float*& room) {
    if (all == nullptr) return;
    sums_ = PacksAt<float, kPart>(room == nullptr ? all + offset
                                                  : std::exchange(room, room + packs * kWidth));
    ForEachInTeam(packs, [&](Index i) {
      for (int part = 0; part < kParts; ++part) At(i, part) = {};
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

  // Every other four threads swap their two parts, so that eight of them use all the banks.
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
    float along = 0;
    float total = 0;
    share.ForEach([&](Index i, std::array<Floats, 2>& both) {
      dgamma.Add(i, [&](int k, float sum) { return fmaf(both[1][k], both[0][k], sum); });
      dbeta.Add(i, [&](int k, float sum) { return both[1][k] + sum; });
      scale(i, both[1]);
      along += Dot(both[1], both[0]);
      total += FoldPack(both[1], Plus());
    });
    if (a.dx == nullptr) return;

    const float each = Reciprocal(static_cast<float>(a.rows.length));
    const float projection = FoldTeam(along, Plus()) * each;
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

// Starts a row on its way to the L2 cache. A team takes its rows one after another, and there are
// too few teams for others to keep the memory busy meanwhile.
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
  ForEachTask(a.chunks, [&](int64_t chunk, bool real) {
    const auto packs = static_cast<PackIndex<kWidth>>(real ? a.rows.length / kWidth : 0);
    float* room =
        a.room == 0 ? nullptr
                    : Shared<float>() + (kTeamBytes / sizeof(float) + size_t{threadIdx.y} * a.room);
    ColumnSums<kWidth> dgamma(a.dgamma, chunk * a.rows.length, packs, room);
    ColumnSums<kWidth> dbeta(a.dbeta, chunk * a.rows.length, packs, room);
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

cuda::KernelFn NormKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const int statistics = centered ? 2 : 1;  // There are as many weights.
  std::vector<int> terms = {0};
  for (int t = 1; t <= addends; ++t) terms.push_back(statistics + t);
  const cuda::RowPlan plan(
      signature, setup.gpu,
      {.inputs = terms,
       .held_elements = cuda::NormHeldElements(SizeOf(signature.inputs[0].dtype), addends > 0),
       .sm_margin = setup.gpu.options.forward_sm_margin});
  const auto kernel = addends > 0
                          ? PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::NormRows, true)
                          : PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::NormRows, false);
  cuda::NormArguments arguments{plan.rows(), static_cast<float>(eps), gamma_offset, addends};
  arguments.gamma.wide = signature.inputs[1].dtype == DType::kF32;
  arguments.beta.wide = signature.inputs[statistics].dtype == DType::kF32;
  return [=, saves_sum = Count(signature.outputs) > 1 + statistics](const cuda::Stream& stream) {
    cuda::NormArguments a = arguments;
    for (int t = 0; t < Count(terms); ++t) a.terms[t] = stream.input(terms[t]);
    a.gamma.first = stream.input(1);
    a.beta.first = stream.input(statistics);
    a.y = stream.output(0);
    a.rstd = stream.output<float>(1);
    a.mean = statistics == 2 ? stream.output<float>(2) : nullptr;
    a.sum = saves_sum ? stream.output(1 + statistics) : nullptr;
    stream.Launch(kernel, plan.grid(), a);
  };
}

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
  return
      [*this, plan, kernel, wanted, task_rows, room = plan.has_room() ? static_cast<int>(sums) : 0,
       wide = signature.inputs[2].dtype == DType::kF32](const cuda::Stream& stream) {
        stream.Launch(kernel, plan.grid(),
                      {plan.rows(),
                       gamma_offset,
                       static_cast<int>(task_rows),
                       CeilDiv(plan.rows().count, task_rows),
                       room,
                       stream.input(0),
                       stream.input(1),
                       {stream.input(2), wide},
                       stream.input<float>(3),
                       centered ? stream.input<float>(4) : nullptr,
                       wanted[0] ? stream.output(0) : nullptr,
                       wanted[1] ? stream.output<float>(1) : nullptr,
                       wanted[2] ? stream.output<float>(2) : nullptr});
      };
}

}  // namespace plait::internal
