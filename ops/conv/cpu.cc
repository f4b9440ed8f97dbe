#include <algorithm>
#include <array>
#include <vector>

#include "plait/ops/conv/kernels.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/sum_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/conv/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/ops/conv/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

using sliding::Pixel;
using sliding::TapFold;
using sliding::Window;
using sliding::WindowAxis;

// Calls `visit(number, pixel, count)` for the output pixels from `begin` up to `end`, in runs that
// stay within one line of an image.
template <class Visit>
HWY_INLINE void ForEachLine(const Window& window, int64_t begin, int64_t end, const Visit& visit) {
  Pixel pixel{begin, {}};
  for (int axis = sliding::kSpatial - 1; axis >= 0; pixel.image /= window[axis--].out) {
    pixel.at[axis] = pixel.image % window[axis].out;
  }
  while (begin < end) {
    const int64_t count = std::min(window[2].out - pixel.at[2], end - begin);
    visit(begin, pixel, count);
    begin += count;
    pixel.at[2] = 0;
    if (++pixel.at[1] < window[1].out) continue;
    pixel.at[1] = 0;
    if (++pixel.at[0] < window[0].out) continue;
    pixel.at[0] = 0;
    ++pixel.image;
  }
}

// Returns the number of the first pixel in the line of the input that these taps read, or -1 if
// that line is padding.
HWY_INLINE int64_t LineOf(const Window& window, const Pixel& pixel, int64_t i, int64_t j) {
  const int64_t d = window[0].At(pixel.at[0], i);
  const int64_t h = window[1].At(pixel.at[1], j);
  if (!window[0].Has(d) || !window[1].Has(h)) return -1;
  return ((pixel.image * window[0].in + d) * window[1].in + h) * window[2].in;
}

// The matrix that has a row for each output pixel, and a column for each tap and channel of a
// group.
class Patches {
 public:
  Patches(const Window& window, int64_t channels, int64_t groups)
      : window_(window),
        channels_(channels),
        group_channels_(channels / groups),
        run_taps_(groups == 1 && window[2].dilation == 1 ? window[2].taps : 1) {}

  int64_t columns() const { return window_.taps() * group_channels_; }

  // Copies a block to rows that are `step` apart.
  void Gather(const float* x, int64_t group, const Block& block, float* to, int64_t step) const {
    if (block.columns == 0) return;
    const WindowAxis& width = window_[2];
    const int64_t run = run_taps_ * group_channels_;
    const int64_t first_tap = block.column / run * run_taps_;
    const std::array first = {first_tap / width.taps / window_[1].taps,
                              first_tap / width.taps % window_[1].taps, first_tap % width.taps};
    const int64_t first_skipped = block.column % run;
    ForEachLine(
        window_, block.row, block.row + block.rows,
        [&](int64_t row, const Pixel& pixel, int64_t count) PLAIT_SIMD {
          auto [i, j, k] = first;
          for (int64_t done = 0, skipped = first_skipped; done < block.columns; skipped = 0) {
            const int64_t length = std::min(run - skipped, block.columns - done);
            const int64_t line = LineOf(window_, pixel, i, j);
            const int64_t start = width.At(pixel.at[2], k) * channels_ + group * group_channels_;
            CopyRuns({line < 0 ? x : x + line * channels_, line < 0 ? 0 : width.in * channels_},
                     start + skipped, length, count, to + (row - block.row) * step + done, step);
            done += length;
            k += run_taps_;
            if (k < width.taps) continue;
            k = 0;
            if (++j < window_[1].taps) continue;
            j = 0;
            ++i;
          }
        });
  }

 private:
  struct Line {
    const float* first;
    int64_t size;
  };

  // Copies a run for each of `count` pixels. What lies outside the line is padding.
  HWY_INLINE void CopyRuns(const Line line, int64_t start, const int64_t length, int64_t count,
                           float* to, const int64_t step) const {
    const int64_t advance = window_[2].stride * channels_;
    for (; count > 0; --count, start += advance, to += step) {
      const int64_t begin = std::clamp<int64_t>(-start, 0, length);
      const int64_t end = std::clamp<int64_t>(line.size - start, begin, length);
      if (end - begin < length) {
        ForEachVector(0, length, [&](int64_t i, auto lanes) PLAIT_SIMD {
          Write(hn::Zero(kFloats), to + i, lanes);
        });
      }
      ForEachVector(begin, end, [&](int64_t i, auto lanes) PLAIT_SIMD {
        Write(Read(line.first + (start + i), lanes), to + i, lanes);
      });
    }
  }

  Window window_;
  int64_t channels_;
  int64_t group_channels_;
  int64_t run_taps_;  // This many neighbouring taps are neighbours in memory too.
};

// Multiplies the patches by the packed weights, a tile of the result and a leaf of its sums at a
// time.
class ConvFn {
 public:
  ConvFn(const sliding::ConvKernel& kernel, const Signature& signature)
      : channels_(signature.inputs[0].shape[1]),
        groups_(signature.inputs[1].shape[0]),
        pixels_(signature.outputs[0].shape[0]),
        outputs_(signature.outputs[0].shape[1] / groups_),
        patches_(kernel.window, channels_, groups_),
        depth_(patches_.columns()),
        gathers_(!kernel.window.pointwise()),
        finisher_(kernel.epilogue, signature),
        grid_(groups_, pixels_, outputs_, /*most_rows=*/144, signature.team) {}

  int64_t scratch_bytes() const {
    return gathers_ ? grid_.rows * patch_step() * int64_t{sizeof(float)} : 0;
  }

  void operator()(const KernelContext& context) const {
    const int64_t grain = GrainFor(grid_.rows * grid_.columns * (1 + depth_ / kPanel));
    context.ParallelFor(grid_.count, grain, [&](int64_t begin, int64_t end, int lane) {
      for (int64_t tile = begin; tile < end; ++tile) RunTile(context, tile, lane);
    });
  }

 private:
  int64_t patch_step() const {
    return RoundUp(std::clamp<int64_t>(depth_, 1, kProductLeaf), kPanel);
  }

  void RunTile(const KernelContext& context, int64_t tile, int lane) const {
    const int64_t group = grid_.GroupOf(tile);
    const auto [row, rows, begin, width] = grid_.At(tile);
    const int64_t end = begin + width;
    const auto* x = context.input<float>(0);
    const float* w = context.input<float>(1) + group * RoundUp(outputs_, kPanel) * depth_;
    const auto strip_at = [&](int64_t k, int64_t column) { return column * depth_ + k * kPanel; };

    for (int64_t k = 0; k == 0 || k < depth_; k += kProductLeaf) {
      if (k > 0 && context.stopped()) return;
      const int64_t depth = std::min(kProductLeaf, depth_ - k);
      const bool last = k + depth == depth_;
      StridedMatrix a{nullptr, rows, depth, gathers_ ? patch_step() : channels_, 1};
      a.first = gathers_ ? context.scratch<float>(lane) : x + row * channels_ + group * depth_ + k;
      if (gathers_) {
        patches_.Gather(x, group, {row, rows, k, depth}, context.scratch<float>(lane), a.row_step);
      }
      for (int64_t column = begin; column < end; column += kStripColumns) {
        const Block block{row, rows, group * outputs_ + column,
                          std::min(kStripColumns, end - column)};
        PanelProduct part{.a = a,
                          .b = w + strip_at(k, column),
                          .columns = block.columns,
                          .c = context.output<float>(0) + row * groups_ * outputs_ + block.column,
                          .c_step = groups_ * outputs_,
                          .accumulate = k > 0,
                          .packed_rows = depth_};
        // The weights are seldom in the cache, so each strip prefetches the one that comes next.
        const int64_t next = column + kStripColumns < end ? strip_at(k, column + kStripColumns)
                             : !last                      ? strip_at(k + depth, begin)
                             : row + rows < pixels_       ? strip_at(0, begin)
                                                          : strip_at(0, end);
        constexpr int64_t kBytes = kPanel * sizeof(float);
        part.next = {reinterpret_cast<uintptr_t>(w) + next * sizeof(float), kStripColumns / kPanel,
                     std::clamp<int64_t>(depth_, 1, kProductLeaf) * kBytes, depth_ * kBytes};
        const int delegated = last ? finisher_.Delegate(context, block, part) : 0;
        MultiplyPanels(part);
        if (last) finisher_.Apply(context, block, delegated);
      }
    }
  }

  int64_t channels_;
  int64_t groups_;
  int64_t pixels_;
  int64_t outputs_;  // This counts the channels of one group.
  Patches patches_;
  int64_t depth_;
  bool gathers_;
  Finisher finisher_;
  BlockGrid grid_;
};

// The fold so far of one pixel's taps, for a vector of channels.
template <TapFold kFold>
struct Running {
  static constexpr bool kSums = kFold == TapFold::kSum || kFold == TapFold::kRoute;

  template <class Lanes>
  HWY_INLINE void Add(const float* x, const float* chosen, int64_t at, Vec w, Lanes lanes) {
    const Vec next = Read(x + at, lanes);
    if constexpr (kFold == TapFold::kSum) {
      value = hn::MulAdd(next, w, value);
    } else if constexpr (kFold == TapFold::kRoute) {
      value = hn::Add(value, hn::IfThenElseZero(hn::Eq(Read(chosen + at, lanes), w), next));
    } else {
      const Mask wins = hn::Or(hn::Gt(next, value), hn::IsNaN(next));
      value = hn::IfThenElse(wins, next, value);
      tap = hn::IfThenElse(hn::Or(wins, hn::Lt(tap, hn::Zero(kFloats))), w, tap);
    }
  }

  Vec value;
  Vec tap;
};

class DepthwiseFn {
 public:
  DepthwiseFn(const sliding::DepthwiseKernel& kernel, const Signature& signature)
      : window_(kernel.window),
        fold_(kernel.fold),
        pixels_(signature.outputs[0].shape[0]),
        channels_(signature.outputs[0].shape[1]),
        finisher_(kernel.epilogue, signature) {}

  void operator()(const KernelContext& context) const {
    using enum TapFold;
    const auto run = fold_ == kSum      ? &DepthwiseFn::Run<kSum>
                     : fold_ == kMax    ? &DepthwiseFn::Run<kMax>
                     : fold_ == kArgMax ? &DepthwiseFn::Run<kArgMax>
                                        : &DepthwiseFn::Run<kRoute>;
    const int64_t grain = RoundUp(GrainFor(channels_ * (1 + window_.taps() / 8)), kBlock);
    context.ParallelFor(pixels_, grain, [&](int64_t begin, int64_t end, int /*lane*/) {
      (this->*run)(context, begin, end);
    });
  }

 private:
  // This many pixels of a line share each load of a weight. It divides the usual widths.
  static constexpr int64_t kBlock = 7;

  struct Operands {
    const float* x;
    const float* w;
    const float* chosen;
    float* y;
  };

  template <TapFold kFold>
  HWY_FLATTEN void Run(const KernelContext& context, int64_t begin, int64_t end) const {
    ForEachLine(window_, begin, end, [&](int64_t first, Pixel pixel, int64_t count) PLAIT_SIMD {
      for (int64_t row = first; row < first + count; row += kBlock, pixel.at[2] += kBlock) {
        const int64_t rows = std::min(kBlock, first + count - row);
        const Operands operands{context.input<float>(0), context.input<float>(1),
                                kFold == TapFold::kRoute ? context.input<float>(2) : nullptr,
                                context.output<float>(0) + row * channels_};
        ForEachVector(0, channels_, [&](int64_t channel, auto lanes) PLAIT_SIMD {
          FoldBlock<kFold>(operands, pixel, rows, channel, lanes);
        });
        finisher_.Apply(context, {row, rows, 0, channels_});
      }
    });
  }

  template <TapFold kFold, class Lanes>
  HWY_INLINE void FoldBlock(const Operands& in, const Pixel& pixel, int64_t rows, int64_t channel,
                            Lanes lanes) const {
    const WindowAxis width = window_[2];
    const int64_t channels = channels_;
    const int64_t step = width.stride * channels;
    std::array<Running<kFold>, kBlock> folds;
    Unrolled<kBlock>([&](int64_t p) PLAIT_SIMD {
      folds[p] = {Splat(Running<kFold>::kSums ? 0 : -kInfinity), Splat(-1)};
    });
    const float* w = in.w + channel;
    for (int64_t i = 0; i < window_[0].taps; ++i) {
      for (int64_t j = 0; j < window_[1].taps; ++j, w += width.taps * channels) {
        const int64_t line = LineOf(window_, pixel, i, j);
        for (int64_t k = 0; line >= 0 && k < width.taps; ++k) {
          const Vec weight = Read(w + k * channels, lanes);
          const int64_t first = width.At(pixel.at[2], k);
          const int64_t at = (line + first) * channels + channel;
          const auto add = [&](int64_t p) PLAIT_SIMD {
            folds[p].Add(in.x, in.chosen, at + p * step, weight, lanes);
          };
          if (first >= 0 && first + (kBlock - 1) * width.stride < width.in) {
            Unrolled<kBlock>(add);
          } else {
            Unrolled<kBlock>([&](int64_t p) PLAIT_SIMD {
              if (width.Has(first + p * width.stride)) add(p);
            });
          }
        }
      }
    }
    Unrolled<kBlock>([&](int64_t p) PLAIT_SIMD {
      if (p >= rows) return;
      Write(kFold == TapFold::kArgMax ? folds[p].tap : folds[p].value,
            in.y + p * channels + channel, lanes);
    });
  }

  Window window_;
  TapFold fold_;
  int64_t pixels_;
  int64_t channels_;
  Finisher finisher_;
};

int64_t ConvScratchBytes(const sliding::ConvKernel& kernel, const Signature& signature) {
  return ConvFn(kernel, signature).scratch_bytes();
}

KernelFn PrepareConv(const sliding::ConvKernel& kernel, const Signature& signature) {
  return ConvFn(kernel, signature);
}

KernelFn PrepareDepthwise(const sliding::DepthwiseKernel& kernel, const Signature& signature) {
  return DepthwiseFn(kernel, signature);
}

KernelFn PrepareUnfold(const sliding::UnfoldKernel& kernel, const Signature& signature) {
  const Shape& shape = signature.outputs[0].shape;
  return [patches = Patches(kernel.window, signature.inputs[0].shape[1], shape[1]), shape,
          first = kernel.first](const KernelContext& context) {
    const int64_t step = shape[1] * shape[2];
    context.ParallelFor(shape[0], GrainFor(step), [&](int64_t begin, int64_t end, int /*lane*/) {
      for (int64_t group = 0; group < shape[1]; ++group) {
        patches.Gather(context.input<float>(0), group, {first + begin, end - begin, 0, shape[2]},
                       context.output<float>(0) + begin * step + group * shape[2], step);
      }
    });
  };
}

HWY_FLATTEN void SumLeaf(const Window& window, const Block& block, const float* x, const float* dy,
                         float* sums) {
  const int64_t channels = block.columns;
  std::fill_n(sums, window.taps() * channels, 0.0F);
  ForEachLine(window, block.row, block.row + block.rows,
              [&](int64_t first, Pixel pixel, int64_t count) PLAIT_SIMD {
                for (int64_t row = first; row < first + count; ++row, ++pixel.at[2]) {
                  ForEachTap(window, pixel, [&](int64_t tap, int64_t input) HWY_ATTR {
                    ForEachVector(0, channels, [&](int64_t c, auto lanes) PLAIT_SIMD {
                      float* sum = sums + tap * channels + c;
                      Write(hn::MulAdd(Read(x + input * channels + c, lanes),
                                       Read(dy + row * channels + c, lanes), Read(sum, lanes)),
                            sum, lanes);
                    });
                  });
                }
              });
}

KernelFn PrepareDepthwiseGrad(const sliding::DepthwiseGradKernel& kernel,
                              const Signature& signature) {
  using sliding::kPixelLeaf;
  return [window = kernel.window, pixels = signature.inputs[1].shape[0],
          channels = signature.inputs[1].shape[1]](const KernelContext& context) {
    const int64_t each = window.taps() * channels;
    const auto sum = [&](int64_t begin, int64_t end, int /*lane*/) {
      for (int64_t leaf = begin; leaf < end; ++leaf) {
        const int64_t row = leaf * kPixelLeaf;
        SumLeaf(window, {row, std::min(kPixelLeaf, pixels - row), 0, channels},
                context.input<float>(0), context.input<float>(1),
                context.output<float>(0) + leaf * each);
      }
    };
    context.ParallelFor(CeilDiv(pixels, kPixelLeaf), GrainFor(kPixelLeaf * each), sum);
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

PLAIT_DISPATCH_KERNEL_FN(sliding::ConvKernel, PrepareConv)
PLAIT_DISPATCH_KERNEL_FN(sliding::DepthwiseKernel, PrepareDepthwise)
PLAIT_DISPATCH_KERNEL_FN(sliding::UnfoldKernel, PrepareUnfold)
PLAIT_DISPATCH_KERNEL_FN(sliding::DepthwiseGradKernel, PrepareDepthwiseGrad)

// Planning must give the same scratch on every processor, so any instruction set's answer will do.
int64_t sliding::ConvKernel::ScratchBytes(const Signature& signature) const {
  return cpu::HWY_STATIC_DISPATCH(ConvScratchBytes)(*this, signature);
}

KernelFn sliding::PackFiltersKernel::ForCpu(const Signature& signature) {
  return [w = signature.inputs[0]](const KernelContext& context) {
    const auto& [dtype, shape, strides, offset] = w;
    const int64_t panels = CeilDiv(shape[1], cpu::kPanel);
    const int64_t taps = shape[2] * shape[3] * shape[4];
    const int64_t each = shape[5] * cpu::kPanel;
    const auto pack = [&](int64_t begin, int64_t end, int /*lane*/) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t tap = part % taps;
        const int64_t output = part / taps % panels * cpu::kPanel;
        const int64_t at = part / taps / panels * strides[0] + output * strides[1] +
                           tap / shape[4] / shape[3] * strides[2] +
                           tap / shape[4] % shape[3] * strides[3] + tap % shape[4] * strides[4];
        cpu::CopyToRows({context.input(0) + at * SizeOf(dtype), shape[5],
                         std::min(cpu::kPanel, shape[1] - output), strides[5], strides[1], dtype},
                        context.output<float>(0) + part * each, cpu::kPanel);
      }
    };
    if (each > 0) context.ParallelFor(shape[0] * panels * taps, GrainFor(each), pack);
  };
}

}  // namespace plait::internal
#endif
