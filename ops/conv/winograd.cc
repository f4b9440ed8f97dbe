// Winograd's F(2x2, 3x3) computes a square of 2x2 outputs from 4x4 inputs with 16 products in place
// of 36. Along each axis, inputs d and weights g give the four terms
//
//   m0 = (d0 - d2) g0                     m2 = (d2 - d1) (g0 - g1 + g2) / 2
//   m1 = (d1 + d2) (g0 + g1 + g2) / 2     m3 = (d1 - d3) g2
//
// and the outputs m0 + m1 + m2 and m1 - m2 - m3. Each output still reads only its own window.
// The terms may subtract an infinity from itself, or overflow, so an output that is not finite is
// computed again as the plain sum.
#include <algorithm>
#include <array>
#include <cmath>

#include "plait/ops/conv/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/conv/winograd.cc"
#include <hwy/foreach_target.h>

#include "plait/ops/conv/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTaps = 3;
constexpr int64_t kTerms = 4;

HWY_INLINE Vec InputTerm(int64_t term, Vec d0, Vec d1, Vec d2, Vec d3) {
  if (term == 0) return hn::Sub(d0, d2);
  return term == 1 ? hn::Add(d1, d2) : term == 2 ? hn::Sub(d2, d1) : hn::Sub(d1, d3);
}

HWY_INLINE Vec WeightTerm(int64_t term, Vec g0, Vec g1, Vec g2) {
  if (term == 0 || term == 3) return term == 0 ? g0 : g2;
  const Vec ends = hn::Add(g0, g2);
  return hn::Mul(term == 1 ? hn::Add(ends, g1) : hn::Sub(ends, g1), Splat(0.5F));
}

// A product has a row for each square. A block takes its four vertical terms in turn, and adds each
// to the output while that is in the cache.
class WinogradFn {
 public:
  WinogradFn(const sliding::WinogradKernel& kernel, const Signature& signature)
      : height_(kernel.window[1]),
        width_(kernel.window[2]),
        skipped_(kernel.skipped),
        w_(signature.inputs[2]),
        channels_(signature.inputs[0].shape[1]),
        outputs_(signature.outputs[0].shape[1]),
        down_(CeilDiv(skipped_[0] + height_.out, 2)),
        across_(CeilDiv(skipped_[1] + width_.out, 2)),
        finisher_(kernel.epilogue, signature),
        grid_(1, signature.outputs[0].shape[0] / kernel.window.outputs() * down_ * across_,
              outputs_, kMostSquares, signature.team) {}

  // The scratch has the four terms of the inputs, those of a strip of products, and a row of zeros.
  int64_t scratch_bytes() const {
    return (kTerms * grid_.rows * (step() + kStripColumns) + step()) * int64_t{sizeof(float)};
  }

  void operator()(const KernelContext& context) const {
    context.ParallelFor(grid_.count, 1, [&](int64_t begin, int64_t end, int lane) {
      for (int64_t i = begin; i < end; ++i) Run(context, grid_.At(i), context.scratch<float>(lane));
    });
  }

 private:
  static constexpr int64_t kMostSquares = 60;

  // Its top left output may lie before the piece.
  struct Square {
    int64_t image, top, left;
  };
  using Squares = std::span<const Square>;

  // The extra panel keeps the rows out of each other's cache sets.
  int64_t step() const { return RoundUp(channels_, kPanel) + kPanel; }

  // Returns the number of an output pixel, or -1 if the piece lacks it.
  int64_t OutputAt(int64_t image, int64_t row, int64_t column) const {
    const bool inside = row >= 0 && row < height_.out && column >= 0 && column < width_.out;
    return inside ? (image * height_.out + row) * width_.out + column : -1;
  }

  void Run(const KernelContext& context, const Block& block, float* terms) const {
    std::array<Square, kMostSquares> all;
    for (int64_t i = 0, at = block.row; i < block.rows; ++i, ++at) {
      all[i] = {at / across_ / down_, at / across_ % down_ * 2 - skipped_[0],
                at % across_ * 2 - skipped_[1]};
    }
    const Squares squares(all.data(), block.rows);
    float* products = terms + kTerms * block.rows * step();
    float* zeros = products + kTerms * block.rows * kStripColumns;
    std::fill_n(zeros, channels_, 0.0F);
    const int64_t end = block.column + block.columns;
    Unrolled<kTerms>([&](int64_t vertical) PLAIT_SIMD {
      TransformInputs(context.input<float>(0), squares, vertical, zeros, terms);
      for (int64_t column = block.column; column < end; column += kStripColumns) {
        const int64_t columns = std::min(kStripColumns, end - column);
        Multiply(context.input<float>(1), block, vertical, column, terms, products);
        AddToOutputs(products, squares, vertical, columns, context.output<float>(0) + column);
      }
    });
    for (int64_t i = 0, count = 0; i < block.rows; i += count) {
      const auto [image, top, left] = squares[i];
      count = std::min(across_ - (block.row + i) % across_, block.rows - i);
      const int64_t first = std::max<int64_t>(left, 0);
      const int64_t pixels = std::min(left + 2 * count, width_.out) - first;
      for (const int64_t row : {top, top + 1}) {
        const int64_t at = OutputAt(image, row, first);
        if (at < 0) continue;
        const Block run{at, pixels, block.column, block.columns};
        if (!AllFinite(context.output<float>(0), run)) SumPlainly(context, run);
        finisher_.Apply(context, run);
      }
    }
  }

  HWY_INLINE bool AllFinite(const float* y, const Block& run) const {
    auto lost = hn::MaskFalse(kFloats);
    for (int64_t pixel = run.row; pixel < run.row + run.rows; ++pixel) {
      const float* row = y + pixel * outputs_ + run.column;
      ForEachVector(0, run.columns, [&](int64_t c, auto lanes) PLAIT_SIMD {
        lost = hn::Or(lost, hn::Not(hn::IsFinite(Read(row + c, lanes))));
      });
    }
    return hn::AllFalse(kFloats, lost);
  }

  HWY_NOINLINE void SumPlainly(const KernelContext& context, const Block& run) const {
    for (int64_t pixel = run.row; pixel < run.row + run.rows; ++pixel) {
      float* y = context.output<float>(0) + pixel * outputs_;
      for (int64_t output = run.column; output < run.column + run.columns; ++output) {
        if (!std::isfinite(y[output])) y[output] = PlainSum(context, pixel, output);
      }
    }
  }

  // The products are exact in f64, so the result is the same with or without fused multiply-adds.
  float PlainSum(const KernelContext& context, int64_t pixel, int64_t output) const {
    const int64_t image = pixel / width_.out / height_.out;
    double sum = 0;
    for (int64_t tap = 0; tap < kTaps * kTaps; ++tap) {
      const int64_t row = height_.At(pixel / width_.out % height_.out, tap / kTaps);
      const int64_t column = width_.At(pixel % width_.out, tap % kTaps);
      const bool inside = height_.Has(row) && width_.Has(column);
      const int64_t x = ((image * height_.in + row) * width_.in + column) * channels_;
      const int64_t w =
          output * w_.strides[0] + tap / kTaps * w_.strides[1] + tap % kTaps * w_.strides[2];
      const FloatMatrix weights{
          context.input(2) + w * SizeOf(w_.dtype), 1, channels_, 0, w_.strides[3], w_.dtype};
      for (int64_t first = 0; first < channels_ && !std::isnan(sum); first += kPanel) {
        const int64_t count = std::min(kPanel, channels_ - first);
        alignas(kAlignment) std::array<float, kPanel> some;
        CopyToRows(weights.Block(0, first, 1, count), some.data(), kPanel);
        for (int64_t c = 0; c < count; ++c) {
          sum += (inside ? context.input<float>(0)[x + first + c] : 0.0) * some[c];
        }
      }
    }
    return static_cast<float>(sum);
  }

  HWY_INLINE void TransformInputs(const float* x, Squares squares, int64_t vertical,
                                  const float* zeros, float* to) const {
    const int64_t apart = std::ssize(squares) * step();
    for (const Square& square : squares) {
      std::array<const float*, kTerms * kTerms> from;
      Unrolled<kTerms * kTerms>([&](int64_t i) PLAIT_SIMD {
        const int64_t row = height_.At(square.top, i / kTerms);
        const int64_t column = width_.At(square.left, i % kTerms);
        from[i] = height_.Has(row) && width_.Has(column)
                      ? x + ((square.image * height_.in + row) * width_.in + column) * channels_
                      : zeros;
      });
      ForEachVector(0, channels_, [&](int64_t c, auto lanes) PLAIT_SIMD {
        std::array<Vec, kTerms> d;
        Unrolled<kTerms>([&](int64_t j) PLAIT_SIMD {
          const auto read = [&](int64_t i)
                                PLAIT_SIMD { return Read(from[i * kTerms + j] + c, lanes); };
          d[j] = InputTerm(vertical, read(0), read(1), read(2), read(3));
        });
        Unrolled<kTerms>([&](int64_t j) PLAIT_SIMD {
          Write(InputTerm(j, d[0], d[1], d[2], d[3]), to + j * apart + c, AllLanes{});
        });
      });
      to += step();
    }
  }

  // The weights are seldom in the cache, so each product prefetches those of the next.
  void Multiply(const float* w, const Block& block, int64_t vertical, int64_t column,
                const float* terms, float* products) const {
    const int64_t end = block.column + block.columns;
    const auto strip = [&](int64_t term, int64_t first) {
      return w + (term * RoundUp(outputs_, kPanel) + first) * channels_;
    };
    for (int64_t j = 0, term = vertical * kTerms; j < kTerms; ++j, ++term) {
      const float* next =
          j + 1 == kTerms && column + kStripColumns < end
              ? strip(term - j, column + kStripColumns)
              : strip((term + 1) % (kTerms * kTerms), j + 1 == kTerms ? block.column : column);
      MultiplyPanels({.a = {terms + j * block.rows * step(), block.rows, channels_, step(), 1},
                      .b = strip(term, column),
                      .columns = std::min(kStripColumns, end - column),
                      .c = products + j * block.rows * kStripColumns,
                      .c_step = kStripColumns,
                      .next = {reinterpret_cast<uintptr_t>(next), 1,
                               kStripColumns * channels_ * int64_t{sizeof(float)}, 0}});
    }
  }

  HWY_INLINE void AddToOutputs(const float* products, Squares squares, int64_t vertical,
                               int64_t columns, float* y) const {
    const int64_t apart = std::ssize(squares) * kStripColumns;
    for (const Square& square : squares) {
      std::array<int64_t, 4> at;
      Unrolled<4>([&](int64_t i) PLAIT_SIMD {
        at[i] = OutputAt(square.image, square.top + i / 2, square.left + i % 2);
      });
      ForEachVector(0, columns, [&](int64_t c, auto lanes) PLAIT_SIMD {
        const auto m = [&](int64_t j) PLAIT_SIMD { return Read(products + j * apart + c, lanes); };
        const std::array pair = {hn::Add(hn::Add(m(0), m(1)), m(2)),
                                 hn::Sub(hn::Sub(m(1), m(2)), m(3))};
        Unrolled<4>([&](int64_t i) PLAIT_SIMD {
          const int64_t turn = vertical - i / 2;
          if (turn < 0 || turn > 2 || at[i] < 0) return;
          float* to = y + at[i] * outputs_ + c;
          const Vec term = pair[i % 2];
          Write(turn == 0 ? term
                : i < 2   ? hn::Add(Read(to, lanes), term)
                          : hn::Sub(Read(to, lanes), term),
                to, lanes);
        });
      });
      products += kStripColumns;
    }
  }

  sliding::WindowAxis height_, width_;
  std::array<int64_t, 2> skipped_;
  Layout w_;
  int64_t channels_, outputs_;
  int64_t down_, across_;  // These count the squares of an image.
  Finisher finisher_;
  BlockGrid grid_;
};

int64_t WinogradScratchBytes(const sliding::WinogradKernel& kernel, const Signature& signature) {
  return WinogradFn(kernel, signature).scratch_bytes();
}

KernelFn PrepareWinograd(const sliding::WinogradKernel& kernel, const Signature& signature) {
  return WinogradFn(kernel, signature);
}

// Transforms some channels of one panel of filters.
void TransformFilters(const std::byte* filters, const Layout& w, const Block& block, float* to) {
  constexpr int64_t kRoom = kStripColumns * kPanel;
  alignas(kAlignment) std::array<float, kTaps * kTaps * kRoom> taps;
  for (int64_t tap = 0; tap < kTaps * kTaps; ++tap) {
    const int64_t at = block.column * w.strides[0] + tap / kTaps * w.strides[1] +
                       tap % kTaps * w.strides[2] + block.row * w.strides[3];
    CopyToRows({filters + at * SizeOf(w.dtype), block.rows, block.columns, w.strides[3],
                w.strides[0], w.dtype},
               taps.data() + tap * kRoom, kPanel);
  }
  const int64_t apart = RoundUp(w.shape[0], kPanel) * w.shape[3];
  for (int64_t at = 0; at < block.rows * kPanel; at += kLanes) {
    const auto g = [&](int64_t tap)
                       PLAIT_SIMD { return Read(&taps[tap * kRoom + at], AllLanes{}); };
    Unrolled<kTerms * kTerms>([&](int64_t term) PLAIT_SIMD {
      const auto down = [&](int64_t j) PLAIT_SIMD {
        return WeightTerm(term / kTerms, g(j), g(kTaps + j), g(2 * kTaps + j));
      };
      Write(WeightTerm(term % kTerms, down(0), down(1), down(2)), to + term * apart + at,
            AllLanes{});
    });
  }
}

KernelFn PrepareFilters(const sliding::WinogradFiltersKernel& /*kernel*/,
                        const Signature& signature) {
  return [w = signature.inputs[0]](const KernelContext& context) {
    const int64_t channels = w.shape[3];
    const auto transform = [&](int64_t begin, int64_t end, int /*lane*/) {
      for (int64_t output = begin * kPanel; output < end * kPanel; output += kPanel) {
        for (int64_t first = 0; first < channels; first += kStripColumns) {
          TransformFilters(context.input(0), w,
                           {first, std::min(kStripColumns, channels - first), output,
                            std::min(kPanel, w.shape[0] - output)},
                           context.output<float>(0) + output * channels + first * kPanel);
        }
      }
    };
    context.ParallelFor(CeilDiv(w.shape[0], kPanel), GrainFor(kTerms * kTerms * kPanel * channels),
                        transform);
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(sliding::WinogradKernel, PrepareWinograd)
PLAIT_DISPATCH_KERNEL_FN(sliding::WinogradFiltersKernel, PrepareFilters)

int64_t sliding::WinogradKernel::ScratchBytes(const Signature& signature) const {
  return cpu::HWY_STATIC_DISPATCH(WinogradScratchBytes)(*this, signature);
}

}  // namespace plait::internal
#endif
