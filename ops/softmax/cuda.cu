#include "plait/ops/softmax/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct SoftmaxArguments {
  // Returns the number of keys that the causal mask leaves visible to a row. They are the first
  // ones.
  __device__ int64_t Visible(int64_t row) const {
    const int64_t seen =
        queries == 0 ? rows.length : row - row / by_queries * queries + diagonal + 1;
    return seen < 0 ? 0 : seen < rows.length ? seen : rows.length;
  }

  Rows rows;
  float scale;
  int64_t queries;  // This is 0 unless the softmax is causal.
  Divisor by_queries;
  int64_t diagonal;
  bool clears_nan;
  float empty_factor;
  const std::byte* first;
  const std::byte* second;
  std::byte* result;
};

// How the logits are made from x. A causal softmax uses kMasked, and its mask may then be null.
enum class Logits : uint8_t { kPlain, kMasked, kBiased };

template <class First, class Second>
struct TwoPacks {
  First first;
  Second second;
};

// Turns a row's logits into its results, and returns the sum of their exponentials.
template <class T, int kWidth, class Share>
__device__ float WriteSoftmax(const SoftmaxArguments& a, Share& share, Pack<T, kWidth>* y) {
  using Index = PackIndex<kWidth>;
  using Floats = Pack<float, kWidth>;
  // The maximum starts above -infinity, so that a row of -infinity has exponentials of 0, not NaN.
  float largest = kLowest;
  share.ForEach([&](Index /*i*/, const Floats& logits) {
    largest = fmaxf(largest, FoldPack(logits, Larger()));
  });
  largest = FoldTeam(largest, Larger());
  const auto exponentiate = [&](Floats& logits) {
    for (int k = 0; k < kWidth; ++k) logits[k] = BoundedExp(logits[k] - largest);
    return FoldPack(logits, Plus());
  };
  const float total = share.Sum(exponentiate);
  const float factor = total == 0 ? a.empty_factor : Reciprocal(total);
  share.ForEach([&](Index i, Floats& weights) {
    if (!Share::kHeld) exponentiate(weights);
    Store(y + i, PackOf<kWidth>([&](int k) { return weights[k] * factor; }).template As<T>());
  });
  return total;
}

template <class T, int kWidth, Logits kLogits>
__global__ void __launch_bounds__(kRowThreads, kLogits == Logits::kPlain ? 2 : 1)
    SoftmaxRows(const __grid_constant__ SoftmaxArguments a) {
  constexpr bool kMasked = kLogits == Logits::kMasked;
  using Index = PackIndex<kWidth>;
  using Floats = Pack<float, kWidth>;
  // A mask's pack is read as one word, which has a nonzero byte for each hidden element.
  using MaskBits =
      std::conditional_t<kWidth == 8, uint64_t, std::conditional_t<kWidth == 4, uint32_t, uint8_t>>;
  using Second = std::conditional_t<kMasked, MaskBits, Pack<T, kWidth>>;
  ForEachTask(a.rows.count, [&](int64_t row, bool active) {
    const int64_t visible = !active ? 0 : kMasked ? a.Visible(row) : a.rows.length;
    const auto whole = static_cast<Index>(static_cast<uint64_t>(visible) / kWidth);
    const int rest = static_cast<int>(visible) & (kWidth - 1);
    const Index packs = whole + (kMasked && rest > 0 ? 1 : 0);
    const auto starts = a.rows.starts(row);
    const auto* x = PacksAt<T, kWidth>(a.first, starts[0]);
    const auto read = [&](Index i) {
      TwoPacks<Pack<T, kWidth>, Second> both{Load(x + i)};
      if constexpr (kLogits == Logits::kBiased) {
        both.second = Load(PacksAt<T, kWidth>(a.second, starts[1]) + i);
      }
      if constexpr (kMasked) {
        if (a.second != nullptr) {
          both.second = reinterpret_cast<const MaskBits*>(a.second + starts[1])[i];
        }
        if (i == whole) both.second |= static_cast<MaskBits>(~uint64_t{0} << 8 * rest);
      }
      return both;
    };
    const auto apply_mask = [](const Second& mask, Floats values, float instead) {
      if constexpr (kMasked) {
        for (int k = 0; k < kWidth; ++k) {
          values[k] = (mask & uint64_t{0xFF} << 8 * k) == 0 ? values[k] : instead;
        }
      }
      return values;
    };
    const auto decode = [&](Index /*i*/, const auto& both) {
      const Floats values = both.first.template As<float>();
      if constexpr (kLogits == Logits::kBiased) {
        const Floats bias = both.second.template As<float>();
        return PackOf<kWidth>([&](int k) { return fmaf(values[k], a.scale, bias[k]); });
      }
      return apply_mask(both.second, PackOf<kWidth>([&](int k) { return values[k] * a.scale; }),
                        -kInfinity);
    };

    auto* y = PacksAt<T, kWidth>(a.result, row * a.rows.length);
    float total = 0;
    WithRowShare<kWidth>(a.rows, packs, read, decode,
                         [&](auto share) { total = WriteSoftmax(a, share, y); });
    // Hidden entries stay 0 in a row of NaNs.
    if (total != total) {
      const Floats nans = PackOf<kWidth>([&](int) { return a.clears_nan ? 0 : total; });
      ForEachInTeam(packs,
                    [&](Index i) { y[i] = apply_mask(read(i).second, nans, 0).template As<T>(); });
    }
    if (kMasked && active) {
      ForEachInTeam(static_cast<Index>(a.rows.length / kWidth) - packs,
                    [&](Index i) { Store(y + packs + i, {}); });
    }
  });
}

// dx = scale y (dy - sum(y dy)). Where y is 0 the entry was hidden, and its dy does not count.
template <class T, int kWidth>
__global__ void __launch_bounds__(kRowThreads, 1)
    SoftmaxGradRows(const __grid_constant__ SoftmaxArguments a) {
  using Index = PackIndex<kWidth>;
  using Floats = Pack<float, kWidth>;
  ForEachTask(a.rows.count, [&](int64_t row, bool active) {
    const auto packs = static_cast<Index>(active ? CeilDiv(a.Visible(row), kWidth) : 0);
    const auto starts = a.rows.starts(row);
    const auto read = [&](Index i) {
      return std::array{Load(PacksAt<T, kWidth>(a.first, starts[0]) + i),
                        Load(PacksAt<T, kWidth>(a.second, starts[1]) + i)};
    };
    const auto decode = [](Index /*i*/, const auto& both) {
      const Floats y = both[0].template As<float>();
      const Floats dy = both[1].template As<float>();
      return std::array{y, PackOf<kWidth>([&](int k) { return y[k] == 0 ? 0 : dy[k]; })};
    };
    auto* dx = PacksAt<T, kWidth>(a.result, row * a.rows.length);
    WithRowShare<kWidth>(a.rows, packs, read, decode, [&](auto share) {
      const float mean = share.Sum([](const auto& both) { return Dot(both[0], both[1]); });
      share.ForEach([&](Index i, const auto& both) {
        const auto element = [&](int k) {
          return both[0][k] == 0 ? 0 : both[0][k] * (a.scale * (both[1][k] - mean));
        };
        Store(dx + i, PackOf<kWidth>(element).template As<T>());
      });
    });
    if (active && a.queries > 0) {
      ForEachInTeam(static_cast<Index>(a.rows.length / kWidth) - packs,
                    [&](Index i) { Store(dx + packs + i, {}); });
    }
  });
}

KernelFn LaunchSoftmax(const SoftmaxParameters& parameters, const Signature& signature,
                       const RowPlan& plan, void (*kernel)(SoftmaxArguments)) {
  const int64_t queries = parameters.diagonal ? signature.outputs[0].shape.end()[-2] : 0;
  const SoftmaxArguments arguments{plan.rows(),
                                   parameters.scale,
                                   queries,
                                   Divisor(queries),
                                   parameters.diagonal.value_or(0),
                                   parameters.clears_nan,
                                   parameters.empty_factor};
  return [=, two = signature.inputs.size() == 2](const Stream& stream) {
    SoftmaxArguments bound = arguments;
    bound.first = stream.input(0);
    bound.second = two ? stream.input(1) : nullptr;
    bound.result = stream.output(0);
    stream.Launch(kernel, plan.grid(), bound);
  };
}

}  // namespace
}  // namespace cuda

cuda::KernelFn SoftmaxKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const bool two = signature.inputs.size() == 2;
  const cuda::RowPlan plan(signature, setup.gpu, {two ? std::vector{0, 1} : std::vector{0}});
  using enum cuda::Logits;
  const auto kernel =
      two && IsFloat(signature.inputs[1].dtype)
          ? PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::SoftmaxRows, kBiased)
      : two || diagonal
          ? PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::SoftmaxRows, kMasked)
          : PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::SoftmaxRows, kPlain);
  return cuda::LaunchSoftmax(*this, signature, plan, kernel);
}

cuda::KernelFn SoftmaxGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const cuda::RowPlan plan(signature, setup.gpu, {.inputs = {0, 1}});
  const auto kernel = PLAIT_FLOAT_KERNEL(plan.dtype(), plan.packed(), cuda::SoftmaxGradRows);
  return cuda::LaunchSoftmax(*this, signature, plan, kernel);
}

}  // namespace plait::internal
