#include "plait/ops/cross_entropy/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct ClassArguments {
  Rows rows;
  ClassPiece piece;
  const std::byte* logits;
  const int64_t* labels;
};

// Calls `visit(i, logits)` for the thread's packs of a row.
template <class T, int kWidth, class Visit>
__device__ void ForEachOfLogits(const ClassArguments& a, int64_t start, PackIndex<kWidth> packs,
                                const Visit& visit) {
  const auto read = [&](auto i) { return Load(PacksAt<T, kWidth>(a.logits, start) + i); };
  const auto decode = [](auto /*i*/, const Pack<T, kWidth>& pack) {
    return pack.template As<float>();
  };
  StreamRow<kWidth>(packs, read, decode).ForEach(visit);
}

struct ClassFoldArguments : ClassArguments {
  RowFold* folds;
  DeviceError* device_error;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kRowThreads, 2)
    FoldClasses(const __grid_constant__ ClassFoldArguments a) {
  ForEachTask(a.rows.count, [&](int64_t row, bool active) {
    const int64_t label = a.labels[row];
    const bool counts = active && a.piece.Accepts(label);
    const auto packs = static_cast<PackIndex<kWidth>>(counts ? a.rows.length / kWidth : 0);
    const int64_t start = a.rows.starts(row)[0];

    // A thread rescales its sum whenever it meets a larger logit, so one pass is enough.
    RowFold own{kLowest};
    ForEachOfLogits<T, kWidth>(a, start, packs, [&](auto /*i*/, const auto& logits) {
      const float largest = fmaxf(own.largest, FoldPack(logits, Larger()));
      const auto weights = PackOf<kWidth>([&](int k) { return BoundedExp(logits[k] - largest); });
      own = {largest, fmaf(own.sum, BoundedExp(own.largest - largest), FoldPack(weights, Plus()))};
    });
    RowFold fold{FoldTeam(own.largest, Larger())};
    fold.sum = FoldTeam(own.sum * BoundedExp(own.largest - fold.largest), Plus());
    if (!active || threadIdx.x != 0) return;
    if (const int64_t at = counts ? label - a.piece.first_class : -1;
        at >= 0 && at < a.rows.length) {
      fold.labelled = Convert<float>(PacksAt<T, 1>(a.logits, start)[at][0]);
    }
    a.folds[row] = counts ? fold : RowFold{};
    if (!counts && label != kIgnoredLabel) a.device_error->Raise(label);
  });
}

struct ClassFinishArguments {
  int64_t rows;
  int64_t pieces;
  const RowFold* parts;
  const int64_t* labels;
  float* losses;
  RowFold* wholes;
  float* counted;
};

__global__ void FinishClasses(const __grid_constant__ ClassFinishArguments a) {
  ForEachItem(a.rows, [&](int64_t row) {
    const RowFold* parts = a.parts + row * a.pieces;
    RowFold whole{kLowest};
    for (int64_t i = 0; i < a.pieces; ++i) whole.largest = fmaxf(whole.largest, parts[i].largest);
    for (int64_t i = 0; i < a.pieces; ++i) {
      whole.sum += parts[i].sum * expf(parts[i].largest - whole.largest);
      whole.labelled += parts[i].labelled;
    }
    const bool counts = a.labels[row] != kIgnoredLabel;
    a.losses[row] = counts ? whole.largest - whole.labelled + logf(whole.sum) : 0;
    a.wholes[row] = whole;
    a.counted[row] = counts ? 1 : 0;
  });
}

struct ClassGradArguments : ClassArguments {
  const RowFold* folds;
  const float* weights;
  std::byte* gradient;
};

// The gradient is weight * (softmax - one_hot(label)).
template <class T, int kWidth>
__global__ void __launch_bounds__(kRowThreads, 2)
    DifferentiateClasses(const __grid_constant__ ClassGradArguments a) {
  using Index = PackIndex<kWidth>;
  ForEachTask(a.rows.count, [&](int64_t row, bool active) {
    const bool counts = a.piece.Accepts(a.labels[row]);
    const int64_t labelled = counts ? a.labels[row] - a.piece.first_class : -1;
    const float largest = a.folds[row].largest;
    const float inverse_sum = 1 / a.folds[row].sum;
    const float weight = a.weights[row];
    const auto packs = static_cast<Index>(active ? a.rows.length / kWidth : 0);
    const auto label_pack =
        static_cast<Index>(labelled >= 0 && labelled < a.rows.length ? labelled / kWidth : -1);
    const int label_index = static_cast<int>(labelled) & (kWidth - 1);
    auto* gradient = PacksAt<T, kWidth>(a.gradient, row * a.rows.length);
    if (!counts) return ForEachInTeam(packs, [&](Index i) { gradient[i] = {}; });
    ForEachOfLogits<T, kWidth>(a, a.rows.starts(row)[0], packs, [&](Index i, const auto& logits) {
      const int index = i == label_pack ? label_index : -1;
      const auto element = [&](int k) {
        return weight * fmaf(BoundedExp(logits[k] - largest), inverse_sum, k == index ? -1.0F : 0);
      };
      Store(gradient + i, PackOf<kWidth>(element).template As<T>());
    });
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn CrossEntropyFoldKernel::ForCuda(const Signature& signature,
                                               cuda::Setup& setup) const {
  setup.explain = [*this](int64_t label) { return ErrorMessage(label); };
  const cuda::RowPlan plan(signature, setup.gpu, {.inputs = {0}});
  const auto kernel = PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::FoldClasses);
  return [*this, plan, kernel](const cuda::Stream& stream) {
    stream.Launch(kernel, plan.grid(),
                  {{plan.rows(), *this, stream.input(0), stream.input<int64_t>(1)},
                   stream.output<RowFold>(0),
                   stream.device_error()});
  };
}

cuda::KernelFn CrossEntropyFinishKernel::ForCuda(const Signature& signature,
                                                 cuda::Setup& /*setup*/) {
  return [rows = signature.inputs[1].size(),
          pieces =
              signature.inputs[0].shape.back() / RowFold::kValues](const cuda::Stream& stream) {
    stream.Launch(cuda::FinishClasses, cuda::GridFor(rows),
                  {rows, pieces, stream.input<RowFold>(0), stream.input<int64_t>(1),
                   stream.output<float>(0), stream.output<RowFold>(1), stream.output<float>(2)});
  };
}

cuda::KernelFn CrossEntropyGradKernel::ForCuda(const Signature& signature,
                                               cuda::Setup& setup) const {
  const cuda::RowPlan plan(signature, setup.gpu, {.inputs = {0}});
  const auto kernel = PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::DifferentiateClasses);
  return [*this, plan, kernel](const cuda::Stream& stream) {
    stream.Launch(kernel, plan.grid(),
                  {{plan.rows(), *this, stream.input(0), stream.input<int64_t>(1)},
                   stream.input<RowFold>(2),
                   stream.input<float>(3),
                   stream.output(0)});
  };
}

}  // namespace plait::internal
