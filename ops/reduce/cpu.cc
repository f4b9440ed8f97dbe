#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/sum_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/reduce/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

#ifndef PLAIT_OPS_REDUCE_FOLD_LOOPS
#define PLAIT_OPS_REDUCE_FOLD_LOOPS
namespace plait::internal::cpu {
namespace {

// Several rows are read at a time, which keeps as many memory streams in flight.
constexpr int kRowsAtOnce = 4;

// The inner loops of one reduction. They read short dense blocks of Value, and accumulate in Total.
template <class Value, class Total>
struct FoldLoops {
  Value identity;
  Total (*combine)(Total, Total);
  Total (*fold_block)(const Value* values, int64_t count);
  // It folds the rows first to last. `into` may be the first of them.
  void (*fold_rows)(std::span<const Value* const> rows, Value* into, int64_t count);
};

}  // namespace
}  // namespace plait::internal::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLookAhead = 2048;

Vec Plus(Vec a, Vec b) { return hn::Add(a, b); }
Vec MinOrNaN(Vec a, Vec b) { return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b); }

double SumBlock(const float* values, int64_t count) {
  return SumOf(count, [=](int64_t i, auto lanes) PLAIT_SIMD {
    PrefetchAt(values + i, kLookAhead);
    return Read(values + i, lanes);
  });
}

// Several running extremes hide the instruction's latency. It drops NaN, which is noted apart.
template <Fold kFold>
double ExtremeOfBlock(const float* values, int64_t count) {
  constexpr int64_t kAtOnce = 4;
  const auto extreme = [](Vec a, Vec b) PLAIT_SIMD {
    return kFold == Fold::kMax ? hn::Max(a, b) : hn::Min(a, b);
  };
  const Vec first = Splat(values[0]);
  std::array<Vec, kAtOnce> best = {first, first, first, first};
  Mask has_nan = hn::MaskFalse(kFloats);
  int64_t i = 0;
  for (; i + kAtOnce * kLanes <= count; i += kAtOnce * kLanes) {
    Unrolled<kAtOnce / 2>([&](int64_t pair) PLAIT_SIMD {
      const Vec a = Read(values + i + 2 * pair * kLanes, AllLanes{});
      const Vec b = Read(values + i + (2 * pair + 1) * kLanes, AllLanes{});
      best[2 * pair] = extreme(best[2 * pair], a);
      best[2 * pair + 1] = extreme(best[2 * pair + 1], b);
      has_nan = hn::Or(has_nan, hn::IsEitherNaN(a, b));
    });
  }
  Vec all = extreme(extreme(best[0], best[1]), extreme(best[2], best[3]));
  ForEachVector(i, count, [&](int64_t j, auto lanes) PLAIT_SIMD {
    const Vec rest = Keep(Read(values + j, lanes), first, lanes);
    all = extreme(all, rest);
    has_nan = hn::Or(has_nan, hn::IsNaN(rest));
  });
  if (!hn::AllFalse(kFloats, has_nan)) return std::numeric_limits<double>::quiet_NaN();
  const float found =
      kFold == Fold::kMax ? hn::ReduceMax(kFloats, all) : hn::ReduceMin(kFloats, all);
  // Which of two zeros the instructions keep depends on the width of a vector.
  return found == 0 ? *std::find(values, values + count, 0.0F) : found;
}

template <Vec (*kCombine)(Vec, Vec)>
void FoldRows(std::span<const float* const> rows, float* into, int64_t count) {
  Unrolled<1 + kRowsAtOnce>([&](int64_t last) PLAIT_SIMD {
    if (last != std::ssize(rows) - 1) return;
    std::array<const float*, 1 + kRowsAtOnce> from{};
    std::copy_n(rows.begin(), last + 1, from.begin());
    ForEachVector(0, count, [&](int64_t i, auto lanes) PLAIT_SIMD {
      Vec result = Read(from[0] + i, lanes);
      Unrolled<kRowsAtOnce>([&](int64_t k) PLAIT_SIMD {
        if (k < last) result = kCombine(result, Read(from[k + 1] + i, lanes));
      });
      Write(result, into + i, lanes);
    });
  });
}

double AddTotals(double a, double b) { return a + b; }
double LargerTotal(double a, double b) { return a > b || a != a ? a : b; }
double SmallerTotal(double a, double b) { return a < b || a != a ? a : b; }

FoldLoops<float, double> FloatLoops(Fold fold) {
  if (fold == Fold::kSum) return {0, AddTotals, SumBlock, FoldRows<Plus>};
  if (fold == Fold::kMax) {
    return {-kInfinity, LargerTotal, ExtremeOfBlock<Fold::kMax>, FoldRows<MaxOrNaN>};
  }
  return {kInfinity, SmallerTotal, ExtremeOfBlock<Fold::kMin>, FoldRows<MinOrNaN>};
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {
namespace cpu {
namespace {

HWY_EXPORT(FloatLoops);

int64_t WrappingAdd(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + b);
}
int64_t Larger(int64_t a, int64_t b) { return std::max(a, b); }
int64_t Smaller(int64_t a, int64_t b) { return std::min(a, b); }

template <int64_t kIdentity, int64_t (*kCombine)(int64_t, int64_t)>
constexpr FoldLoops<int64_t, int64_t> kIntegerLoops = {
    kIdentity, kCombine,
    [](const int64_t* values, int64_t count) {
      int64_t total = kIdentity;
      for (int64_t i = 0; i < count; ++i) total = kCombine(total, values[i]);
      return total;
    },
    [](std::span<const int64_t* const> rows, int64_t* into, int64_t count) {
      if (rows[0] != into) std::copy_n(rows[0], count, into);
      for (const int64_t* row : rows.subspan(1)) {
        for (int64_t i = 0; i < count; ++i) into[i] = kCombine(into[i], row[i]);
      }
    }};

// A task folds at most this many columns, whose running sums then stay in the cache.
constexpr int64_t kWidest = 1024;

template <class Value, class Total>
class Reducer {
 public:
  Reducer(const ReduceKernel& kernel, const Signature& signature, FoldLoops<Value, Total> loops)
      : loops_(loops),
        divisor_(std::is_integral_v<Value> ? 1 : kernel.divisor),
        leaf_(kernel.of_chunks && kernel.fold == Fold::kSum ? 1 : kSumLeaf),
        chunk_(kernel.chunk()),
        outer_(signature.inputs[0].shape[0]),
        length_(signature.inputs[0].shape[1]),
        inner_(signature.inputs[0].shape[2]),
        chunks_(signature.outputs[0].shape[1]),
        in_width_(SizeOf(signature.inputs[0].dtype)),
        out_width_(SizeOf(signature.outputs[0].dtype)),
        read_(signature.inputs[0].dtype, in_width_),
        store_(Storing(DTypeOf<Value>(), signature.outputs[0].dtype)) {
    constexpr int64_t kNarrowest = 128;
    const int64_t shares = CeilDiv(signature.team, outer_ * chunks_);
    const int64_t blocks = RoundUp(CeilDiv(inner_, kWidest), shares);
    width_ = std::max(RoundUp(CeilDiv(inner_, blocks), kSumLanes), kNarrowest);
  }

  // A task is one chunk of one outer index, and a block of inner ones.
  void operator()(const KernelContext& context) const {
    const int64_t blocks = CeilDiv(inner_, width_);
    const int64_t per_chunk = chunks_ == 1 ? length_ : chunk_;
    const int64_t grain = GrainFor(per_chunk * std::min(inner_, width_));
    context.ParallelFor(
        outer_ * chunks_ * blocks, grain, [&](int64_t begin, int64_t end, int lane) {
          Value* sums = inner_ > 1 && length_ > 0 ? context.scratch<Value>(lane) : nullptr;
          for (int64_t task = begin; task < end; ++task) {
            const int64_t result = task / blocks;
            const int64_t column = task % blocks * width_;
            const int64_t first = result % chunks_ * per_chunk;
            const int64_t count = std::min(per_chunk, length_ - first);
            const int64_t start = (result / chunks_ * length_ + first) * inner_ + column;
            // An empty input has a null address, to which nothing may be added.
            const std::byte* in = context.input(0) + (count > 0 ? start * in_width_ : 0);
            std::byte* out = context.output(0) + (result * inner_ + column) * out_width_;
            FoldChunk(in, count, std::min(width_, inner_ - column), sums, out);
          }
        });
  }

 private:
  using Block = std::array<Value, std::max(kWidest, kSumLeaf)>;

  void FoldChunk(const std::byte* in, int64_t rows, int64_t width, Value* sums,
                 std::byte* out) const {
    alignas(64) Block buffer;
    std::array<Total, kWidest> totals;
    std::fill_n(totals.begin(), width, loops_.identity);
    for (int64_t row = 0; row < rows; row += leaf_) {
      const std::byte* leaf = in + row * inner_ * in_width_;
      const int64_t count = std::min(leaf_, rows - row);
      if (inner_ == 1 && count > 1) {
        const Total total = loops_.fold_block(read_(leaf, count, buffer.data()), count);
        totals[0] = loops_.combine(totals[0], total);
        continue;
      }
      const Value* folded =
          count == 1 ? read_(leaf, width, buffer.data()) : FoldLeaf(leaf, count, width, sums);
      for (int64_t i = 0; i < width; ++i) totals[i] = loops_.combine(totals[i], folded[i]);
    }
    Store(totals.data(), width, buffer.data(), out);
  }

  // Folds each column of a leaf in the order that `fold_block` has along a row. `sums` has a row
  // for each running sum, and the first is returned.
  const Value* FoldLeaf(const std::byte* in, int64_t rows, int64_t width, Value* sums) const {
    alignas(64) std::array<Block, kRowsAtOnce> buffers;
    // Short rows that are next to each other go to all the running sums as one long row.
    const int64_t together = inner_ * kSumLanes <= kWidest ? kSumLanes : 1;
    for (int64_t first = 0; first < rows; first += kRowsAtOnce * kSumLanes) {
      const int64_t end = std::min(first + kRowsAtOnce * kSumLanes, rows);
      for (int64_t lane = 0; lane < kSumLanes; lane += together) {
        Value* into = sums + lane * width;
        for (int64_t row = first + lane; row < end;) {
          const int64_t height = std::min(together, end - row);
          std::array<const Value*, 1 + kRowsAtOnce> terms = {into};
          size_t count = row == lane ? 0 : 1;
          for (int k = 0; row + height <= end; row += kSumLanes) {
            terms[count++] =
                read_(in + row * inner_ * in_width_, height * width, buffers[k++].data());
          }
          loops_.fold_rows({terms.data(), count}, into, height * width);
        }
      }
    }
    for (int64_t half = kSumLanes / 2; half > 0; half /= 2) {
      const std::array<const Value*, 2> halves = {sums, sums + std::min(half, rows) * width};
      if (rows > half) loops_.fold_rows(halves, sums, std::min(rows - half, half) * width);
    }
    return sums;
  }

  void Store(const Total* totals, int64_t count, Value* buffer, std::byte* out) const {
    for (int64_t i = 0; i < count; ++i) {
      buffer[i] = divisor_ == 1 ? static_cast<Value>(totals[i])
                                : static_cast<Value>(static_cast<double>(totals[i]) / divisor_);
    }
    store_(reinterpret_cast<const std::byte*>(buffer), sizeof(Value), out, out_width_, count);
  }

  FoldLoops<Value, Total> loops_;
  double divisor_;
  int64_t leaf_, chunk_;
  int64_t outer_, length_, inner_, chunks_;
  int64_t width_;  // A block has this many columns.
  int64_t in_width_, out_width_;
  BlockReader<Value> read_;
  Converter store_;
};

KernelFn Prepare(const ReduceKernel& kernel, const Signature& signature) {
  if (IsFloat(signature.outputs[0].dtype)) {
    return Reducer(kernel, signature, HWY_DYNAMIC_DISPATCH(FloatLoops)(kernel.fold));
  }
  using Limits = std::numeric_limits<int64_t>;
  return Reducer(kernel, signature,
                 kernel.fold == Fold::kSum   ? kIntegerLoops<0, WrappingAdd>
                 : kernel.fold == Fold::kMax ? kIntegerLoops<Limits::min(), Larger>
                                             : kIntegerLoops<Limits::max(), Smaller>);
}

KernelFn PrepareLanes(int64_t skipped, const Layout& x) {
  return [skipped, shape = x.shape, width = SizeOf(x.dtype),
          read = BlockReader<float>(x.dtype, SizeOf(x.dtype)),
          add = HWY_DYNAMIC_DISPATCH(FloatLoops)(Fold::kSum).fold_rows](
             const KernelContext& context) {
    const int64_t terms = shape[1] * shape[2];
    const int64_t round = kSumLanes * shape[2];
    context.ParallelFor(shape[0], GrainFor(terms), [&](int64_t begin, int64_t end, int /*lane*/) {
      alignas(64) std::array<float, kWidest> buffer;
      for (int64_t outer = begin; outer < end; ++outer) {
        for (int64_t done = 0, count = 0; done < terms; done += count) {
          const int64_t at = (skipped * shape[2] + done) % round;
          count = std::min({terms - done, round - at, kWidest});
          float* sums = context.output<float>(0) + outer * round + at;
          const std::array<const float*, 2> both = {
              sums, read(context.input(0) + (outer * terms + done) * width, count, buffer.data())};
          add(both, sums, count);
        }
      }
    });
  };
}

}  // namespace
}  // namespace cpu

int64_t ReduceKernel::ScratchBytes(const Signature& signature) {
  const Shape& in = signature.inputs[0].shape;
  const DType running = IsFloat(signature.outputs[0].dtype) ? DType::kF32 : DType::kI64;
  const int64_t sums = std::min(in[1], kSumLanes) * std::min(in[2], cpu::kWidest);
  return in[2] == 1 ? 0 : sums * SizeOf(running);
}

KernelFn ReduceKernel::ForCpu(const Signature& signature) const {
  return cpu::Prepare(*this, signature);
}

KernelFn SumLanesKernel::ForCpu(const Signature& signature) const {
  return cpu::PrepareLanes(skipped, signature.inputs[0]);
}

}  // namespace plait::internal
#endif
