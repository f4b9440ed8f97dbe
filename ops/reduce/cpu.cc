#include <algorithm>
#include <array>
#include <limits>

#include "plait/ops/reduce/kernels.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/machine.h"
#include "plait/runtime/kernel/kernel_context.h"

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
  void (*fold_rows)(const std::array<const Value*, kRowsAtOnce>& rows, Value* into, int64_t count);
};

}  // namespace
}  // namespace plait::internal::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kLookAhead = 2048;

Vec Plus(Vec a, Vec b) { return hn::Add(a, b); }

double SumBlock(const float* values, int64_t count) {
  return SumOf(count, [=](int64_t i, auto lanes) PLAIT_SIMD {
    PrefetchAt(values + i, kLookAhead);
    return Read(values + i, lanes);
  });
}

double MaxBlock(const float* values, int64_t count) {
  Vec largest = Splat(-kInfinity);
  ForEachVector(0, count, [&](int64_t i, auto lanes) PLAIT_SIMD {
    largest = MaxOrNaN(largest, Keep(Read(values + i, lanes), largest, lanes));
  });
  if (!hn::AllFalse(kFloats, hn::IsNaN(largest))) return std::numeric_limits<double>::quiet_NaN();
  return hn::ReduceMax(kFloats, largest);
}

template <Vec (*kCombine)(Vec, Vec)>
void FoldRows(const std::array<const float*, kRowsAtOnce>& rows, float* into, int64_t count) {
  ForEachVector(0, count, [rows, into](int64_t i, auto lanes) PLAIT_SIMD {
    const Vec first = kCombine(Read(rows[0] + i, lanes), Read(rows[1] + i, lanes));
    const Vec second = kCombine(Read(rows[2] + i, lanes), Read(rows[3] + i, lanes));
    // `into` has room for whole vectors, and a masked store would stall the next load.
    Write(kCombine(Read(into + i, AllLanes{}), kCombine(first, second)), into + i, AllLanes{});
  });
}

double AddTotals(double a, double b) { return a + b; }
double LargerTotal(double a, double b) { return a > b || a != a ? a : b; }

FoldLoops<float, double> FloatLoops(Fold fold) {
  if (fold == Fold::kSum) return {0, AddTotals, SumBlock, FoldRows<Plus>};
  return {-kInfinity, LargerTotal, MaxBlock, FoldRows<MaxOrNaN>};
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

template <int64_t kIdentity, int64_t (*kCombine)(int64_t, int64_t)>
constexpr FoldLoops<int64_t, int64_t> kIntegerLoops = {
    kIdentity, kCombine,
    [](const int64_t* values, int64_t count) {
      int64_t total = kIdentity;
      for (int64_t i = 0; i < count; ++i) total = kCombine(total, values[i]);
      return total;
    },
    [](const std::array<const int64_t*, kRowsAtOnce>& rows, int64_t* into, int64_t count) {
      for (const int64_t* row : rows) {
        for (int64_t i = 0; i < count; ++i) into[i] = kCombine(into[i], row[i]);
      }
    }};

template <class Value, class Total>
class Reducer {
 public:
  Reducer(const Signature& signature, FoldLoops<Value, Total> loops, double divisor)
      : loops_(loops),
        divisor_(divisor),
        outer_(signature.inputs[0].shape[0]),
        length_(signature.inputs[0].shape[1]),
        inner_(signature.inputs[0].shape[2]),
        chunks_(signature.outputs[0].shape[1]),
        in_width_(SizeOf(signature.inputs[0].dtype)),
        out_width_(SizeOf(signature.outputs[0].dtype)),
        read_(signature.inputs[0].dtype, in_width_),
        store_(Storing(DTypeOf<Value>(), signature.outputs[0].dtype)) {}

  // A task is one chunk of one outer index, and up to a block of inner ones.
  void operator()(const KernelContext& context) const {
    const int64_t blocks = CeilDiv(inner_, kBlock);
    const int64_t per_chunk = CeilDiv(length_, chunks_);
    const int64_t grain = GrainFor(per_chunk * std::min(inner_, kBlock));
    context.ParallelFor(
        outer_ * chunks_ * blocks, grain, [&](int64_t begin, int64_t end, int /*lane*/) {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t result = task / blocks;
            const int64_t column = task % blocks * kBlock;
            const int64_t first = std::min(result % chunks_ * per_chunk, length_);
            const int64_t count = std::min(per_chunk, length_ - first);
            const int64_t start = (result / chunks_ * length_ + first) * inner_ + column;
            // An empty input has a null address, to which nothing may be added.
            const std::byte* in = context.input(0) + (count > 0 ? start * in_width_ : 0);
            std::byte* out = context.output(0) + (result * inner_ + column) * out_width_;
            inner_ == 1 ? FoldRun(in, count, out)
                        : FoldColumns(in, count, std::min(kBlock, inner_ - column), out);
          }
        });
  }

 private:
  static constexpr int64_t kBlock = 1024;
  using Block = std::array<Value, kBlock>;

  void FoldRun(const std::byte* in, int64_t count, std::byte* out) const {
    alignas(64) Block buffer;
    Total total = loops_.identity;
    for (int64_t i = 0; i < count; i += kBlock) {
      const int64_t length = std::min(kBlock, count - i);
      total = loops_.combine(
          total, loops_.fold_block(read_(in + i * in_width_, length, buffer.data()), length));
    }
    Store(&total, 1, buffer.data(), out);
  }

  void FoldColumns(const std::byte* in, int64_t rows, int64_t width, std::byte* out) const {
    constexpr int64_t kRowsPerTotal = 256;
    alignas(64) std::array<Block, kRowsAtOnce> buffers;
    alignas(64) Block running;
    std::array<Total, kBlock> totals;
    std::fill_n(totals.begin(), width, loops_.identity);
    for (int64_t row = 0; row < rows;) {
      std::fill_n(running.begin(), RoundUp(width, kMostLanes), loops_.identity);
      for (const int64_t stop = std::min(row + kRowsPerTotal, rows); row < stop;
           row += kRowsAtOnce) {
        std::array<const Value*, kRowsAtOnce> group;
        for (int k = 0; k < kRowsAtOnce; ++k) {
          Value* buffer = buffers[k].data();
          if (row + k >= rows) std::fill_n(buffer, width, loops_.identity);
          group[k] =
              row + k < rows ? read_(in + (row + k) * inner_ * in_width_, width, buffer) : buffer;
        }
        loops_.fold_rows(group, running.data(), width);
      }
      for (int64_t i = 0; i < width; ++i) totals[i] = loops_.combine(totals[i], running[i]);
    }
    Store(totals.data(), width, running.data(), out);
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
  int64_t outer_, length_, inner_, chunks_;
  int64_t in_width_, out_width_;
  BlockReader<Value> read_;
  Converter store_;
};

KernelFn Prepare(const ReduceKernel& kernel, const Signature& signature) {
  if (IsFloat(signature.outputs[0].dtype)) {
    return Reducer(signature, HWY_DYNAMIC_DISPATCH(FloatLoops)(kernel.fold), kernel.divisor);
  }
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  return Reducer(
      signature,
      kernel.fold == Fold::kSum ? kIntegerLoops<0, WrappingAdd> : kIntegerLoops<kLowest, Larger>,
      1);
}

}  // namespace
}  // namespace cpu

KernelFn ReduceKernel::ForCpu(const Signature& signature) const {
  return cpu::Prepare(*this, signature);
}

}  // namespace plait::internal
#endif
