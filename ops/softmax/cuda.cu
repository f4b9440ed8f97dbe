#include "plait/ops/softmax/kernels.h"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct SoftmaxArguments {
  // How many keys causality leaves to a row. They are the first ones.
  __device__ int64_t Visible(int64_t row) const {
    const int64_t seen = queries == 0 ? rows.length : row % queries + diagonal + 1;
    return seen < 0 ? 0 : seen < rows.length ? seen : rows.length;
  }

  Rows rows;
  float scale;
  int64_t queries;  // 0 unless causal.
  int64_t diagonal;
  bool biased;
  bool clears_nan;
  const std::byte* first;
  const std::byte* second;
  std::byte* result;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kMostThreads, 1)
    SoftmaxRows(const __grid_constant__ SoftmaxArguments a) {
  ForEachTask(a.rows.count, [&](int64_t row, bool real) {
    const int64_t visible = real ? a.Visible(row) : 0;
    const int64_t packs = CeilDiv(visible, kWidth);
    const auto starts = a.rows.starts(row);
    RowCache cache(a.rows);
    const auto* x = cache.Fetch<T, kWidth>(a.first, starts[0], packs);
    const auto* bias = a.biased ? cache.Fetch<T, kWidth>(a.second, starts[1], packs) : nullptr;
    const auto* mask = a.second == nullptr || a.biased
                           ? nullptr
                           : cache.Fetch<uint8_t, kWidth>(a.second, starts[1], packs);
    RowCache::Wait();

    // `function` of each logit of a pack, but `if_hidden` for those that are hidden.
    const auto each = [&](int64_t i, float if_hidden, const auto& function) {
      const Pack<float, kWidth> values = x[i].template As<float>();
      const Pack<uint8_t, kWidth> hidden = mask == nullptr ? Pack<uint8_t, kWidth>{} : mask[i];
      const Pack<float, kWidth> added =
          a.biased ? bias[i].template As<float>() : Pack<float, kWidth>{};
      const auto left = static_cast<int>(std::min<int64_t>(visible - i * kWidth, kWidth));
      return PackOf<kWidth>([&](int k) {
        const float value = function(values[k] * a.scale + added[k]);
        return k < left && hidden[k] == 0 ? value : if_hidden;
      });
    };
    const float largest = LargestOfRow(
        packs, [&](int64_t i) { return each(i, kLowest, [](float logit) { return logit; }); });
    const auto weight = [&](float logit) { return BoundedExp(logit - largest); };
    const float total = SumOfRow(packs, [&](int64_t i) { return each(i, 0, weight); });
    const float factor = total == 0 ? 0 : 1 / total;

    const int64_t kept = a.clears_nan && total != total ? 0 : packs;
    auto* y = PacksAt<T, kWidth>(a.result, row * a.rows.length);
    ForEachInTeam(real ? a.rows.length / kWidth : 0, [&](int64_t i) {
      const auto share = [&](float logit) { return weight(logit) * factor; };
      y[i] = (i < kept ? each(i, 0, share) : Pack<float, kWidth>{}).template As<T>();
    });
  });
}

// dx = scale y (dy - sum(y dy)). Where y is 0 the entry was hidden, and its dy does not count.
template <class T, int kWidth>
__global__ void __launch_bounds__(kMostThreads, 1)
    SoftmaxGradRows(const __grid_constant__ SoftmaxArguments a) {
  ForEachTask(a.rows.count, [&](int64_t row, bool real) {
    const int64_t packs = real ? CeilDiv(a.Visible(row), kWidth) : 0;
    const auto starts = a.rows.starts(row);
    RowCache cache(a.rows);
    const auto* y = cache.Fetch<T, kWidth>(a.first, starts[0], packs);
    const auto* dy = cache.Fetch<T, kWidth>(a.second, starts[1], packs);
    RowCache::Wait();

    const auto weighed = [&](int64_t i, float shift, float scale) {
      const Pack<float, kWidth> weights = y[i].template As<float>();
      const Pack<float, kWidth> upstream = dy[i].template As<float>();
      return PackOf<kWidth>([&](int k) {
        return weights[k] == 0 ? 0 : weights[k] * (scale * (upstream[k] - shift));
      });
    };
    const float mean = SumOfRow(packs, [&](int64_t i) { return weighed(i, 0, 1); });
    auto* dx = PacksAt<T, kWidth>(a.result, row * a.rows.length);
    ForEachInTeam(real ? a.rows.length / kWidth : 0, [&](int64_t i) {
      dx[i] = (i < packs ? weighed(i, mean, a.scale) : Pack<float, kWidth>{}).template As<T>();
    });
  });
}

RowPlan PlanSoftmax(const Signature& signature, const Gpu& gpu) {
  RowPlan::Needs needs{Count(signature.inputs)};
  for (const Layout& input : signature.inputs) needs.cached_bytes += SizeOf(input.dtype);
  return {signature, gpu, needs};
}

Routine LaunchSoftmax(const SoftmaxParameters& parameters, const Signature& signature,
                      const RowPlan& plan, void (*kernel)(SoftmaxArguments)) {
  const SoftmaxArguments arguments{
      plan.rows(),
      parameters.scale,
      parameters.diagonal ? signature.outputs[0].shape.end()[-2] : 0,
      parameters.diagonal.value_or(0),
      signature.inputs.size() == 2 && IsFloat(signature.inputs[1].dtype),
      parameters.clears_nan};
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

cuda::Routine SoftmaxKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const cuda::RowPlan plan = cuda::PlanSoftmax(signature, setup.gpu);
  return cuda::LaunchSoftmax(*this, signature, plan, PLAIT_ROW_KERNEL(plan, cuda::SoftmaxRows));
}

cuda::Routine SoftmaxGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const cuda::RowPlan plan = cuda::PlanSoftmax(signature, setup.gpu);
  return cuda::LaunchSoftmax(*this, signature, plan, PLAIT_ROW_KERNEL(plan, cuda::SoftmaxGradRows));
}

}  // namespace plait::internal
