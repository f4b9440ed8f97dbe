#include <algorithm>
#include <cmath>

#include "plait/ops/cross_entropy/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/cross_entropy/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// `labelled` is the label's index in this piece of the row. It is out of range if another piece has
// the label.
template <class T>
RowFold FoldLogits(const Rows& rows, const T* logits, int64_t labelled) {
  Vec largest = Splat(std::numeric_limits<float>::lowest());
  ForEachVector(0, rows.length(), [&](int64_t i, auto lanes) PLAIT_SIMD {
    largest = hn::Max(largest, Keep(Read(logits + i, lanes), largest, lanes));
  });
  largest = hn::MaxOfLanes(kFloats, largest);
  const double sum =
      SumOf(rows.length(), [=, ahead = rows.look_ahead(0)](int64_t i, auto lanes) PLAIT_SIMD {
        PrefetchAt(logits + i, ahead);
        return Keep(ExpBelow(Read(logits + i, lanes), largest), hn::Zero(kFloats), lanes);
      });
  const bool here = labelled >= 0 && labelled < rows.length();
  return {hn::GetLane(largest), static_cast<float>(sum),
          here ? hn::GetLane(Read(logits + labelled, FirstLanes{1})) : 0};
}

// The gradient is weight * (softmax - one_hot(label)).
template <class T>
void DifferentiateLogits(const Rows& rows, const T* logits, int64_t labelled, const RowFold& fold,
                         float weight, T* gradient) {
  const Vec largest = Splat(fold.largest);
  const Vec inverse_sum = Splat(1 / fold.sum);
  Generate(gradient, rows.length(), rows.stream(), [=](int64_t i, auto lanes) PLAIT_SIMD {
    const Mask is_label = hn::Eq(hn::Iota(kFloats, 0), Splat(static_cast<float>(labelled - i)));
    const Vec exponential = ExpBelow(Read(logits + i, lanes), largest);
    return hn::Mul(Splat(weight),
                   hn::MulSub(exponential, inverse_sum, hn::IfThenElseZero(is_label, Splat(1))));
  });
}

KernelFn PrepareFold(const ClassPiece& piece, const Signature& signature) {
  return WithStorageType(signature.inputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return
        [piece, rows = Rows(std::span(signature.inputs).first(1))](const KernelContext& context) {
          rows.ForEach(context, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
            const int64_t label = context.input<int64_t>(1)[row];
            RowFold& fold = context.output<RowFold>(0)[row] = {};
            if (piece.Accepts(label)) {
              fold = FoldLogits(rows, At(context.input<T>(0), at[0]), label - piece.first_class);
            } else if (label != kIgnoredLabel) {
              context.Fail(BadInput(piece.ErrorMessage(label)));
            }
          });
        };
  });
}

KernelFn PrepareGradient(const ClassPiece& piece, const Signature& signature) {
  return WithStorageType(signature.inputs[0].dtype, [&]<class T>(T) -> KernelFn {
    return [piece,
            rows = Rows(std::span(signature.inputs).first(1))](const KernelContext& context) {
      rows.ForEach(context, [&](int64_t row, const Walk::Offsets& at, int /*lane*/) {
        const int64_t label = context.input<int64_t>(1)[row];
        T* gradient = context.output<T>(0) + row * rows.length();
        if (label == kIgnoredLabel) {
          std::fill_n(gradient, rows.length(), T{});
          return;
        }
        DifferentiateLogits(rows, At(context.input<T>(0), at[0]), label - piece.first_class,
                            context.input<RowFold>(2)[row], context.input<float>(3)[row], gradient);
      });
    };
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(CrossEntropyFoldKernel, PrepareFold)
PLAIT_DISPATCH_KERNEL_FN(CrossEntropyGradKernel, PrepareGradient)

KernelFn CrossEntropyFinishKernel::ForCpu(const Signature& signature) {
  return
      [rows = signature.inputs[1].size(),
       pieces = signature.inputs[0].shape.back() / RowFold::kValues](const KernelContext& context) {
        for (int64_t row = 0; row < rows; ++row) {
          const std::span parts(context.input<RowFold>(0) + row * pieces, pieces);
          RowFold whole{std::ranges::max(parts, {}, &RowFold::largest).largest};
          for (const RowFold& part : parts) {
            whole.sum += part.sum * std::exp(part.largest - whole.largest);
            whole.labelled += part.labelled;
          }
          const bool counts = context.input<int64_t>(1)[row] != kIgnoredLabel;
          context.output<float>(0)[row] =
              counts ? whole.largest - whole.labelled + std::log(whole.sum) : 0;
          context.output<RowFold>(1)[row] = whole;
          context.output<float>(2)[row] = counts ? 1 : 0;
        }
      };
}

}  // namespace plait::internal
#endif
