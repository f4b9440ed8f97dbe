#include <algorithm>
#include <array>
#include <cmath>

#include "plait/ops/softmax/kernels.h"
#include "plait/runtime/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/softmax/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

struct Problem {
  Problem(const SoftmaxParameters& given, const Signature& signature)
      : parameters(given),
        rows(signature.inputs, /*work=*/4),
        queries(given.diagonal ? signature.outputs[0].shape.end()[-2] : 1) {}

  // How many keys causality leaves to a row. They are the first ones.
  int64_t Visible(int64_t row) const {
    if (!parameters.diagonal) return rows.length();
    return std::clamp<int64_t>(row % queries + *parameters.diagonal + 1, 0, rows.length());
  }

  SoftmaxParameters parameters;
  Rows rows;
  int64_t queries;
};

template <class Lanes>
HWY_INLINE Mask Hidden(const uint8_t* mask, Lanes lanes) {
  constexpr hn::RebindToUnsigned<Floats> kWords;
  return hn::RebindMask(kFloats,
                        hn::Ne(hn::PromoteTo(kWords, LoadBits(mask, lanes)), hn::Zero(kWords)));
}

// The second input's type: none, a mask's, or a bias's.
struct NoMask {};

template <class M, class Lanes>
HWY_INLINE Vec Masked(Vec logit, const M* mask, int64_t i, Lanes lanes) {
  if constexpr (std::is_same_v<M, uint8_t>) {
    return hn::IfThenElse(Hidden(mask + i, lanes), Splat(-kInfinity), logit);
  } else if constexpr (std::is_same_v<M, float>) {
    return hn::Add(logit, Read(mask + i, lanes));
  } else {
    return logit;
  }
}

// The three passes over a row. `work` holds it in whole vectors: first its logits, then their
// exponentials. Lambdas take copies, since the compiler must assume that a store changes anything
// that is referred to.

// Returns the largest.
template <class T, class M>
HWY_INLINE float KeepLogits(const T* x, const M* mask, Vec scale, int64_t visible, float* work) {
  const auto keep_logit = [=](int64_t i, auto lanes) PLAIT_SIMD {
    const Vec logit =
        Keep(Masked(hn::Mul(Read(x + i, lanes), scale), mask, i, lanes), Splat(-kInfinity), lanes);
    hn::Store(logit, kFloats, work + i);
    return logit;
  };
  // Starting above -inf makes a row with nothing visible sum to 0, not to NaN.
  Vec even = Splat(std::numeric_limits<float>::lowest());
  Vec odd = even;
  int64_t paired = 0;
  for (; paired + 2 * kLanes <= visible; paired += 2 * kLanes) {
    even = hn::Max(even, keep_logit(paired, AllLanes{}));
    odd = hn::Max(odd, keep_logit(paired + kLanes, AllLanes{}));
  }
  ForEachVector(paired, visible, [&](int64_t i, auto lanes) PLAIT_SIMD {
    even = hn::Max(even, keep_logit(i, lanes));
  });
  return hn::ReduceMax(kFloats, hn::Max(even, odd));
}

// Returns their sum. It has the most arithmetic, so it fetches what the other passes will need.
HWY_INLINE float Exponentiate(float* work, int64_t visible, Vec largest, const std::byte* next_x,
                              const std::byte* y, int64_t width) {
  const int64_t padded = RoundUp(visible, kLanes);
  hn::Store(hn::Zero(kFloats), kFloats, work + padded);  // For a load that straddles the end.
  const auto weigh = [=](int64_t i) PLAIT_SIMD {
    PrefetchAt(next_x, i * width);
    PrefetchAt(y, i * width);
    const Vec weight = BoundedExp(hn::Sub(hn::Load(kFloats, work + i), largest));
    hn::Store(weight, kFloats, work + i);
    return weight;
  };
  constexpr int64_t kBlock = 32 * kLanes;  // As in SumOf, which short rows would feel.
  double total = 0;
  for (int64_t i = 0; i < padded;) {
    Vec sum = hn::Zero(kFloats);
    for (const int64_t end = std::min(i + kBlock, padded); i < end; i += kLanes) {
      sum = hn::Add(sum, weigh(i));
    }
    total += hn::ReduceSum(kFloats, sum);
  }
  return static_cast<float>(total);
}

template <class T>
HWY_INLINE void Normalise(const float* work, int64_t visible, float total, const Rows& rows, T* y) {
  const Vec factor = Splat(total > 0 ? 1 / total : 1);
  const int64_t padded = RoundUp(visible, kLanes);
  Generate(y, rows.length(), rows.stream(), [=](int64_t i, auto /*lanes*/) PLAIT_SIMD {
    return i < padded ? hn::Mul(hn::LoadU(kFloats, work + i), factor) : hn::Zero(kFloats);
  });
}

template <class T, class M>
void ForwardBlock(const Problem& problem, int64_t first, int64_t count, const T* x, const M* mask,
                  float* work, T* y) {
  const Rows& rows = problem.rows;
  const int64_t stride = RoundUp(rows.length(), kLanes) + kLanes;
  const int64_t x_step = rows.step(0);
  const int64_t mask_step = rows.step(1);
  const Vec scale = Splat(problem.parameters.scale);
  std::array<int64_t, Rows::kLargestBlock> visible;
  std::array<float, Rows::kLargestBlock> largest;
  std::array<float, Rows::kLargestBlock> totals;
  for (int64_t r = 0; r < count; ++r) {
    visible[r] = problem.Visible(first + r);
    largest[r] = KeepLogits(At(x, r * x_step), At(mask, r * mask_step), scale, visible[r],
                            work + r * stride);
  }
  for (int64_t r = 0; r < count; ++r) {
    const auto* next_x = reinterpret_cast<const std::byte*>(x) + r * x_step + rows.look_ahead(0);
    const auto* own_y = reinterpret_cast<const std::byte*>(y + r * rows.length());
    totals[r] = Exponentiate(work + r * stride, visible[r], Splat(largest[r]), next_x,
                             rows.stream() ? next_x : own_y, sizeof(T));
  }
  for (int64_t r = 0; r < count; ++r, work += stride) {
    for (int64_t i = 0; std::isnan(totals[r]) && i < RoundUp(visible[r], kLanes); ++i) {
      bool hidden = i >= visible[r] || problem.parameters.clears_nan;
      if constexpr (std::is_same_v<M, uint8_t>) hidden = hidden || At(mask, r * mask_step)[i] != 0;
      work[i] = hidden ? 0 : totals[r];
    }
    Normalise(work, visible[r], totals[r], rows, y + r * rows.length());
  }
}

// dx = scale y (dy - sum(y dy)). Where y is 0 the entry was hidden, and its dy does not count.
template <class T>
void BackwardRow(const Problem& problem, int64_t visible, const T* y, const T* dy, T* dx) {
  const auto weigh = [y](int64_t i, auto lanes, Vec value) PLAIT_SIMD {
    const Vec weight = Read(y + i, lanes);
    return hn::IfThenZeroElse(hn::Eq(weight, hn::Zero(kFloats)), hn::Mul(weight, value));
  };
  const Vec mean = Splat(static_cast<float>(SumOf(visible, [&](int64_t i, auto lanes) PLAIT_SIMD {
    return weigh(i, lanes, Read(dy + i, lanes));
  })));
  const Vec scale = Splat(problem.parameters.scale);
  const int64_t y_ahead = problem.rows.look_ahead(0);
  const int64_t dy_ahead = problem.rows.look_ahead(1);
  const Rows& rows = problem.rows;
  Generate(dx, rows.length(), rows.stream(), [&](int64_t i, auto lanes) PLAIT_SIMD {
    if (i >= visible) return hn::Zero(kFloats);
    PrefetchAt(y + i, y_ahead);
    PrefetchAt(dy + i, dy_ahead);
    return weigh(i, lanes, hn::Mul(scale, hn::Sub(Read(dy + i, lanes), mean)));
  });
}

template <class T, class M>
Routine ForwardRoutine(const Problem& problem) {
  return [problem](const Call& call) {
    problem.rows.ForEachBlock(
        call, [&](int64_t row, int64_t count, const Walk::Offsets& at, int lane) {
          ForwardBlock(problem, row, count, At(call.input<T>(0), at[0]),
                       std::is_same_v<M, NoMask> ? nullptr : At(call.input<M>(1), at[1]),
                       call.scratch<float>(lane), call.output<T>(0) + row * problem.rows.length());
        });
  };
}

Routine PrepareForward(const SoftmaxParameters& parameters, const Signature& signature) {
  const Problem problem(parameters, signature);
  const bool masked = signature.inputs.size() == 2;
  if (masked && IsFloat(signature.inputs[1].dtype)) return ForwardRoutine<float, float>(problem);
  return WithStorageType(signature.outputs[0].dtype, [&]<class T>(T) {
    return masked ? ForwardRoutine<T, uint8_t>(problem) : ForwardRoutine<T, NoMask>(problem);
  });
}

Routine PrepareBackward(const SoftmaxParameters& parameters, const Signature& signature) {
  return WithStorageType(signature.outputs[0].dtype, [&]<class T>(T) -> Routine {
    return [problem = Problem(parameters, signature)](const Call& call) {
      problem.rows.ForEach(call, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
        BackwardRow(problem, problem.Visible(row), At(call.input<T>(0), at[0]),
                    At(call.input<T>(1), at[1]), call.output<T>(0) + row * problem.rows.length());
      });
    };
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

int64_t SoftmaxKernel::ScratchBytes(const Signature& signature) {
  const int64_t length = signature.outputs[0].shape.back();
  return cpu::Rows::BlockOf(length) * (length + 2 * cpu::kMostLanes) * SizeOf(DType::kF32);
}

PLAIT_DISPATCH_ROUTINE(SoftmaxKernel, PrepareForward)
PLAIT_DISPATCH_ROUTINE(SoftmaxGradKernel, PrepareBackward)

}  // namespace plait::internal
#endif
