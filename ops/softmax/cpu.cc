#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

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
        rows(signature.inputs, /*work=*/2),
        queries(given.diagonal ? signature.outputs[0].shape.end()[-2] : 1) {}

  // Returns the number of keys that the causal mask leaves visible to a row. They are the first
  // ones.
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

// The type M of the second input is NoMask, uint8_t for a mask, or float for a bias.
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

// A row takes three passes. Between them `work` holds it in whole vectors, first as logits and then
// as exponentials. A pass may handle its first vectors one at a time, and `Finish` handles the
// rest.

template <class T, class M>
struct MaxPass {
  template <class Lanes>
  HWY_INLINE void Step(int64_t i, Lanes lanes) {
    const Vec logit =
        Keep(Masked(hn::Mul(Read(x + i, lanes), scale), mask, i, lanes), Splat(-kInfinity), lanes);
    hn::Store(logit, kFloats, work + i);
    largest = hn::Max(largest, logit);
  }

  HWY_INLINE Vec Finish(int64_t from) {
    ForEachVector(from, visible, [&](int64_t i, auto lanes) PLAIT_SIMD { Step(i, lanes); });
    // A later load may straddle the end of the row, and must find zeros there.
    hn::Store(hn::Zero(kFloats), kFloats, work + RoundUp(visible, kLanes));
    return hn::MaxOfLanes(kFloats, largest);
  }

  const T* x;
  const M* mask;
  float* work;
  int64_t visible;
  Vec scale;
  // Starting above -inf makes a row with nothing visible sum to 0, not to NaN.
  Vec largest = Splat(std::numeric_limits<float>::lowest());
};

struct ExpPass {
  // Handles the vectors in a range, and calls `interleaved` for each. It adds them in the same
  // order as SumOf.
  template <class Interleaved>
  HWY_INLINE void Steps(int64_t from, int64_t to, const Interleaved& interleaved) {
    while (from < to) {
      const int64_t end = std::min(RoundUp(from + 1, kSumLeaf), to);
      leaf.Add(std::exchange(from, end), end, [&](int64_t i, auto /*lanes*/) PLAIT_SIMD {
        const Vec weight = ExpBelow(hn::Load(kFloats, work + i), largest);
        hn::Store(weight, kFloats, work + i);
        interleaved(i);
        return weight;
      });
      if (end % kSumLeaf != 0) break;
      total += leaf.Total();
      leaf = LeafSum();
    }
  }

  HWY_INLINE float Finish(int64_t from) {
    Steps(from, RoundUp(visible, kLanes), [](int64_t /*i*/) {});
    return static_cast<float>(total + leaf.Total());
  }

  float* work;
  int64_t visible;
  Vec largest;
  LeafSum leaf;
  double total = 0;
};

// Stores that bypass the cache are fast only if they fill whole lines. So the line that two rows
// share is put together in `seam`, which has room for two lines.
template <class T>
struct WritePass {
  static constexpr int64_t kLine = kAlignment / sizeof(T);

  // Writes the elements before the row's first whole line, and leaves them out of the row.
  HWY_INLINE void Align(bool first_row) {
    const auto head = static_cast<int64_t>(-(reinterpret_cast<uintptr_t>(y) / sizeof(T)) % kLine);
    if (head == 0) return;
    if (first_row) {
      Store(0, head);
    } else {
      Stage(0, head, seam + kLine - head);
      for (int64_t i = 0; i < kLine; i += kLanes) {
        Stream(hn::Load(kFloats, seam + i), y + head - kLine + i);
      }
    }
    *this = {work + head, visible - head, y + head, length - head, seam, factor};
  }

  int64_t whole_lines() const { return length & -kLine; }

  HWY_INLINE Vec Probability(int64_t i) const {
    return hn::Mul(hn::LoadU(kFloats, work + i), factor);
  }
  HWY_INLINE Vec Result(int64_t i) const {
    return i < visible ? Probability(i) : hn::Zero(kFloats);
  }

  HWY_INLINE void Store(int64_t from, int64_t to) const {
    ForEachVector(from, to,
                  [&](int64_t i, auto lanes) PLAIT_SIMD { Write(Result(i), y + i, lanes); });
  }
  HWY_INLINE void Stage(int64_t from, int64_t to, float* at) const {
    for (int64_t i = from; i < to; i += kLanes) hn::StoreU(Result(i), kFloats, at + (i - from));
  }

  HWY_INLINE void FinishStreaming(int64_t from, bool last_row) const {
    for (int64_t i = from; i < whole_lines(); i += kLanes) Stream(Result(i), y + i);
    last_row ? Store(whole_lines(), length) : Stage(whole_lines(), length, seam);
  }

  const float* work;
  int64_t visible;
  T* y;
  int64_t length;
  float* seam;
  Vec factor;
};

// A NaN spreads to the visible entries of its row, but not to the hidden ones.
template <class M>
void SpreadNaN(const Problem& problem, const M* mask, int64_t visible, float nan, float* work) {
  for (int64_t i = 0; i < RoundUp(visible, kLanes); ++i) {
    bool hidden = i >= visible || problem.parameters.clears_nan;
    if constexpr (std::is_same_v<M, uint8_t>) hidden = hidden || mask[i] != 0;
    work[i] = hidden ? 0 : nan;
  }
}

// The loop is a software pipeline. Each iteration reads one row, exponentiates the row before it,
// and writes the row before that. The arithmetic of the second pass hides the memory latency of the
// other two.
template <class T, class M>
void ForwardRows(const Problem& problem, int64_t first, int64_t count, const T* x, const M* mask,
                 float* work, T* y) {
  const Rows& rows = problem.rows;
  const int64_t length = rows.length();
  const int64_t stride = RoundUp(length, kLanes) + kLanes;
  const bool stream = Streams<T>(rows.stream(), length);
  const int64_t ahead = rows.look_ahead(0);
  std::array works = {work, work + stride, work + 2 * stride};
  std::array<int64_t, 3> visible{};
  alignas(kAlignment) std::array<float, 2 * WritePass<T>::kLine> seam;
  Vec largest = hn::Zero(kFloats);
  Vec factor = largest;
  for (int64_t r = 0; r < count + 2; ++r) {
    works = {works[2], works[0], works[1]};
    visible = {r < count ? problem.Visible(first + r) : 0, visible[0], visible[1]};
    const int64_t read = std::min(r, count - 1);
    MaxPass<T, M> max_pass{At(x, read * rows.step(0)), At(mask, read * rows.step(1)), works[0],
                           visible[0], Splat(problem.parameters.scale)};
    ExpPass exp_pass{works[1], visible[1], largest};
    WritePass<T> write_pass{works[2], visible[2],  y + std::max<int64_t>(r - 2, 0) * length,
                            length,   seam.data(), factor};
    if (stream && r >= 2) write_pass.Align(/*first_row=*/r == 2);
    const int64_t writable = std::clamp<int64_t>(write_pass.visible, 0, write_pass.whole_lines());
    const int64_t together = std::min({visible[0], visible[1], writable}) & -kSumLanes;
    if (stream) {
      exp_pass.Steps(0, together, [&](int64_t i) PLAIT_SIMD {
        PrefetchAt(max_pass.x + i, ahead);
        max_pass.Step(i, AllLanes{});
        Stream(write_pass.Probability(i), write_pass.y + i);
      });
    } else {
      exp_pass.Steps(0, together, [&](int64_t i) PLAIT_SIMD {
        max_pass.Step(i, AllLanes{});
        Write(write_pass.Probability(i), write_pass.y + i, AllLanes{});
      });
    }
    if (r < count) largest = max_pass.Finish(together);
    if (r >= 1 && r <= count) {
      const float total = exp_pass.Finish(together);
      factor = Splat(total > 0 ? 1 / total : total == 0 ? problem.parameters.empty_factor : 1);
      if (std::isnan(total)) {
        SpreadNaN(problem, At(mask, (r - 1) * rows.step(1)), visible[1], total, works[1]);
      }
    }
    if (r < 2) continue;
    stream ? write_pass.FinishStreaming(together, /*last_row=*/r == count + 1)
           : write_pass.Store(together, length);
  }
}

// dx = scale y (dy - sum(y dy)). Where y is 0 the entry was hidden, and its dy does not count.
template <class T>
void BackwardRow(const Problem& problem, int64_t visible, const T* y, const T* dy, T* dx) {
  const auto times_y = [y](int64_t i, auto lanes, Vec value) PLAIT_SIMD {
    const Vec weight = Read(y + i, lanes);
    return hn::IfThenZeroElse(hn::Eq(weight, hn::Zero(kFloats)), hn::Mul(weight, value));
  };
  const Vec mean = Splat(static_cast<float>(SumOf(visible, [&](int64_t i, auto lanes) PLAIT_SIMD {
    return times_y(i, lanes, Read(dy + i, lanes));
  })));
  const Vec scale = Splat(problem.parameters.scale);
  const int64_t y_ahead = problem.rows.look_ahead(0);
  const int64_t dy_ahead = problem.rows.look_ahead(1);
  const Rows& rows = problem.rows;
  Generate(dx, rows.length(), rows.stream(), [&](int64_t i, auto lanes) PLAIT_SIMD {
    if (i >= visible) return hn::Zero(kFloats);
    PrefetchAt(y + i, y_ahead);
    PrefetchAt(dy + i, dy_ahead);
    return times_y(i, lanes, hn::Mul(scale, hn::Sub(Read(dy + i, lanes), mean)));
  });
}

template <class T, class M>
KernelFn ForwardFn(const Problem& problem) {
  return [problem](const KernelContext& context) {
    problem.rows.ForEachRun(
        context, problem.rows.count(),
        [&](int64_t row, int64_t count, const Walk::Offsets& at, int lane) {
          ForwardRows(problem, row, count, At(context.input<T>(0), at[0]),
                      std::is_same_v<M, NoMask> ? nullptr : At(context.input<M>(1), at[1]),
                      context.scratch<float>(lane),
                      context.output<T>(0) + row * problem.rows.length());
        });
  };
}

KernelFn PrepareForward(const SoftmaxParameters& parameters, const Signature& signature) {
  const Problem problem(parameters, signature);
  const bool masked = signature.inputs.size() == 2;
  return WithStorageType(signature.outputs[0].dtype, [&]<class T>(T) {
    if (masked && IsFloat(signature.inputs[1].dtype)) return ForwardFn<T, float>(problem);
    return masked ? ForwardFn<T, uint8_t>(problem) : ForwardFn<T, NoMask>(problem);
  });
}

KernelFn PrepareBackward(const SoftmaxParameters& parameters, const Signature& signature) {
  return WithStorageType(signature.outputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return [problem = Problem(parameters, signature)](const KernelContext& context) {
      problem.rows.ForEach(context, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
        BackwardRow(problem, problem.Visible(row), At(context.input<T>(0), at[0]),
                    At(context.input<T>(1), at[1]),
                    context.output<T>(0) + row * problem.rows.length());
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
  // Each of the three passes needs a row.
  return 3 * (length + 2 * cpu::kMostLanes) * SizeOf(DType::kF32);
}

PLAIT_DISPATCH_KERNEL_FN(SoftmaxKernel, PrepareForward)
PLAIT_DISPATCH_KERNEL_FN(SoftmaxGradKernel, PrepareBackward)

}  // namespace plait::internal
#endif
