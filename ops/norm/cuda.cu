// The forward pass of rms_norm and layer_norm.
#include "plait/ops/norm/kernels.h"
#include "plait/ops/norm/weights.cuh"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal {
namespace cuda {
namespace {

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

// The sum is rounded after each addition, as it would be by separate kernels.
template <class T, int kWidth>
__device__ Pack<T, kWidth> AddRounded(const Pack<T, kWidth>& a, const Pack<T, kWidth>& b) {
  const Pack<float, kWidth> left = a.template As<float>();
  const Pack<float, kWidth> right = b.template As<float>();
  return PackOf<kWidth>([&](int k) { return left[k] + right[k]; }).template As<T>();
}

template <class T, int kWidth, class Share>
__device__ void Normalise(const NormArguments& a, int64_t row, bool active, float pivot,
                          Share& share) {
  using Floats = Pack<float, kWidth>;
  const auto length = static_cast<float>(a.rows.length);
  const auto subtract = [](const Floats& x, float shift) {
    return PackOf<kWidth>([&](int k) { return x[k] - shift; });
  };
  float mean = 0;
  if (a.mean != nullptr) {
    mean = pivot + share.Sum([&](const Floats& x) {
      return FoldPack(subtract(x, pivot), Plus());
    }) / length;
  }
  const float squares = share.Sum([&](Floats& x) {
    x = subtract(x, mean);
    return Dot(x, x);
  });
  const float rstd = 1 / sqrtf(squares / length + a.eps);
  if (active && threadIdx.x == 0) {
    a.rstd[row] = rstd;
    if (a.mean != nullptr) a.mean[row] = mean;
  }

  auto* y = PacksAt<T, kWidth>(a.y, row * a.rows.length);
  share.ForEach([&](PackIndex<kWidth> i, Floats& x) {
    if (!Share::kHeld) x = subtract(x, mean);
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
  ForEachTask(a.rows.count, [&](int64_t row, bool active) {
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
    const auto packs = static_cast<Index>(active ? a.rows.length / kWidth : 0);
    // The mean is summed relative to the first element, so a large offset costs no accuracy and a
    // constant row is exact.
    const float pivot =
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
        [&](auto share) { Normalise<T, kWidth>(a, row, active, pivot, share); });
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn NormKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const int statistics = centered ? 2 : 1;  // There are as many weights as statistics.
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
  arguments.gamma.is_f32 = signature.inputs[1].dtype == DType::kF32;
  arguments.beta.is_f32 = signature.inputs[statistics].dtype == DType::kF32;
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

}  // namespace plait::internal
