#include <algorithm>
#include <cmath>

#include "plait/ops/norm/kernels.h"
#include "plait/runtime/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/norm/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

template <class Term>
HWY_INLINE double MeanOf(int64_t count, const Term& term) {
  return SumOf(count, term) / static_cast<double>(count);
}

// The mean is summed relative to the first element, so a large offset costs no accuracy and a
// constant row is exact.
template <class T>
float RowMean(const T* x, int64_t width) {
  const Vec pivot = Splat(width == 0 ? 0 : hn::GetLane(Read(x, FirstLanes{1})));
  const double offset = MeanOf(width, [=](int64_t i, auto lanes) PLAIT_SIMD {
    return Keep(hn::Sub(Read(x + i, lanes), pivot), hn::Zero(kFloats), lanes);
  });
  return static_cast<float>(hn::GetLane(pivot) + offset);
}

template <class T>
struct Forward {
  void operator()(const KernelContext& context) const {
    rows.ForEachBlock(context,
                      [&](int64_t first, int64_t count, const Walk::Offsets& at, int /*lane*/) {
                        Block(context, first, count, At(context.input<T>(0), at[0]));
                      });
  }

  void Block(const KernelContext& context, int64_t first, int64_t count, const T* block) const {
    const int64_t width = rows.length();
    const int64_t step = rows.step(0);
    const float* gamma = context.input<float>(1);
    const float* beta = kernel.centered ? context.input<float>(2) : nullptr;
    float* rstds = context.output<float>(1) + first;
    float* means = kernel.centered ? context.output<float>(2) + first : nullptr;
    for (int64_t r = 0; means != nullptr && r < count; ++r) {
      means[r] = RowMean(At(block, r * step), width);
    }
    for (int64_t r = 0; r < count; ++r) {
      const T* x = At(block, r * step);
      const Vec mean = Splat(means == nullptr ? 0 : means[r]);
      const double variance = MeanOf(width, [=](int64_t i, auto lanes) PLAIT_SIMD {
        const Vec deviation = Keep(hn::Sub(Read(x + i, lanes), mean), hn::Zero(kFloats), lanes);
        return hn::Mul(deviation, deviation);
      });
      rstds[r] = 1 / std::sqrt(static_cast<float>(variance + kernel.eps));
    }

    const Vec offset = Splat(kernel.gamma_offset);
    const int64_t ahead = rows.look_ahead(0);
    T* out = context.output<T>(0) + first * width;
    for (int64_t r = 0; r < count; ++r) {
      const T* x = At(block, r * step);
      const Vec mean = Splat(means == nullptr ? 0 : means[r]);
      const Vec rstd = Splat(rstds[r]);
      Generate(out + r * width, width, rows.stream(), [=](int64_t i, auto lanes) PLAIT_SIMD {
        PrefetchAt(x + i, ahead);
        const Vec normal = hn::Mul(hn::Sub(Read(x + i, lanes), mean), rstd);
        const Vec scaled = hn::Mul(normal, hn::Add(Read(gamma + i, lanes), offset));
        return beta == nullptr ? scaled : hn::Add(scaled, Read(beta + i, lanes));
      });
    }
  }

  NormKernel kernel;
  Rows rows;
};

// With n the normalised row and g = dy gamma: dx = rstd (g - mean(g) - n mean(g n)), where
// rms_norm lacks the mean(g). dgamma sums dy n over the rows, and dbeta sums dy.
template <class T>
struct Backward {
  void operator()(const KernelContext& context) const {
    const int64_t grain = RoundUp(GrainFor(rows.length()), kernel.chunk_rows);
    rows.ForEach(context, grain, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
      Row(context, row, At(context.input<T>(0), at[0]), At(context.input<T>(1), at[1]));
    });
  }

  // Returns the running sums of this row's chunk, or null if they are not wanted.
  float* ChunkSums(const KernelContext& context, int output, int64_t row) const {
    if (!wanted[output]) return nullptr;
    float* sums = context.output<float>(output) + row / kernel.chunk_rows * rows.length();
    if (row % kernel.chunk_rows == 0 && !kernel.resumes) std::fill_n(sums, rows.length(), 0.0F);
    return sums;
  }

  void Row(const KernelContext& context, int64_t row, const T* x, const T* dy) const {
    const int64_t width = rows.length();
    const Vec rstd = Splat(context.input<float>(3)[row]);
    const Vec mean = Splat(kernel.centered ? context.input<float>(4)[row] : 0);
    const auto normal = [=](int64_t i, auto lanes) PLAIT_SIMD {
      return Keep(hn::Mul(hn::Sub(Read(x + i, lanes), mean), rstd), hn::Zero(kFloats), lanes);
    };
    const auto scaled = [dy, gamma = context.input<float>(2), offset = Splat(kernel.gamma_offset)](
                            int64_t i, auto lanes) PLAIT_SIMD {
      return hn::Mul(Read(dy + i, lanes), hn::Add(Read(gamma + i, lanes), offset));
    };

    float* dgamma = ChunkSums(context, 1, row);
    float* dbeta = ChunkSums(context, 2, row);
    const int64_t x_ahead = rows.look_ahead(0);
    const int64_t dy_ahead = rows.look_ahead(1);
    const double dot = MeanOf(width, [&](int64_t i, auto lanes) PLAIT_SIMD {
      PrefetchAt(x + i, x_ahead);
      const Vec n = normal(i, lanes);
      const Vec upstream = Read(dy + i, lanes);
      if (dgamma != nullptr) {
        Write(hn::MulAdd(upstream, n, Read(dgamma + i, lanes)), dgamma + i, lanes);
      }
      if (dbeta != nullptr) Write(hn::Add(upstream, Read(dbeta + i, lanes)), dbeta + i, lanes);
      return hn::Mul(scaled(i, lanes), n);
    });
    if (!wanted[0]) return;

    const Vec projection = Splat(static_cast<float>(dot));
    const Vec shift = Splat(kernel.centered ? static_cast<float>(MeanOf(width, scaled)) : 0);
    T* out = context.output<T>(0) + row * width;
    Generate(out, width, rows.stream(), [&](int64_t i, auto lanes) PLAIT_SIMD {
      PrefetchAt(dy + i, dy_ahead);
      return hn::Mul(rstd,
                     hn::NegMulAdd(normal(i, lanes), projection, hn::Sub(scaled(i, lanes), shift)));
    });
  }

  NormGradKernel kernel;
  Rows rows;
  std::array<bool, 3> wanted;
};

KernelFn PrepareForward(const NormKernel& kernel, const Signature& signature) {
  return WithStorageType(signature.inputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return Forward<T>{kernel, Rows(std::span(signature.inputs).first(1), /*work=*/2)};
  });
}

KernelFn PrepareBackward(const NormGradKernel& kernel, const Signature& signature) {
  const auto wanted = [&](int output) { return signature.outputs[output].size() > 0; };
  return WithStorageType(signature.inputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return Backward<T>{
        kernel, Rows(std::span(signature.inputs).first(2)), {wanted(0), wanted(1), wanted(2)}};
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(NormKernel, PrepareForward)
PLAIT_DISPATCH_KERNEL_FN(NormGradKernel, PrepareBackward)

}  // namespace plait::internal
#endif
