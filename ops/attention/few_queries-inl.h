// Computes the forward pass of a stack that has too few queries to fill a vector, as it has while a
// model generates text. The lanes hold keys instead, and keys and values are read where they are.
// Every sum has the same terms, in the same order, as in a tile of many queries.
#if defined(PLAIT_OPS_ATTENTION_FEW_QUERIES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_ATTENTION_FEW_QUERIES_INL_H_
#undef PLAIT_OPS_ATTENTION_FEW_QUERIES_INL_H_
#else
#define PLAIT_OPS_ATTENTION_FEW_QUERIES_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "plait/ops/attention/block-inl.h"
#include "plait/runtime/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

// Prefetches the next `count` rows, and drops them from `rows`.
HWY_INLINE void PrefetchRows(Runs& rows, int64_t count) {
  for (; count > 0 && rows.count > 0; --count, --rows.count, rows.first += rows.step) {
    const auto first = static_cast<int64_t>(rows.first);
    for (int64_t i = 0; i < rows.bytes; i += kAlignment) PrefetchAt(nullptr, first + i);
  }
}

// Sets row r of `scores` to the products of query r with the scaled keys.
template <class T>
HWY_FLATTEN void ScoreKeys(Tile queries, InputRows keys, float scale, Tile scores, Runs upcoming) {
  const int64_t squares = CeilDiv(queries.columns, kLanes) * CeilDiv(keys.count, kLanes);
  const int64_t pace = CeilDiv(upcoming.count, std::max<int64_t>(squares, 1));
  const std::byte* const last = keys.At(keys.count - 1);
  Fill(scores.Columns(0, keys.count), 0);
  // The features are the outer loop, so that one square need not wait for the sums of the last.
  ForEachVector(0, queries.columns, [&](int64_t feature, auto lanes) PLAIT_SIMD {
    const std::byte* row = keys.At(0);
    for (int64_t key = 0; key < keys.count; key += kLanes) {
      PrefetchRows(upcoming, pace);
      std::array<Vec, kLanes> square;
      Unrolled<kLanes>([&](int64_t i) PLAIT_SIMD {
        square[i] = hn::Mul(Read(reinterpret_cast<const T*>(row) + feature, lanes), Splat(scale));
        row = row == last ? row : row + keys.row_step;
      });
      TransposeSquare(square);
      for (int64_t r = 0; r < queries.rows; ++r) {
        const float* query = queries.Row(r) + feature;
        Vec sum = scores.Get(r, key);
        Unrolled<kLanes>([&](int64_t i)
                             PLAIT_SIMD { sum = hn::MulAdd(square[i], Splat(query[i]), sum); });
        scores.Set(r, key, sum);
      }
    }
  });
}

// Sets `sums` to `shrink` times itself plus the weighted values, and returns the sum of the
// weights. A weight of 0 hides even a value that is not finite.
template <class T>
HWY_FLATTEN float WeighValues(const float* weights, InputRows values, Vec shrink, Tile sums,
                              Runs& upcoming, int64_t period) {
  float total = 0;
  const auto add = [&]<int64_t kVectors>(int64_t column, auto lanes) PLAIT_SIMD {
    std::array<Vec, kVectors> leaf;
    Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD { leaf[v] = hn::Zero(kFloats); });
    const std::byte* row = values.At(0);
    total = 0;
    for (int64_t key = 0, wait = 0; key < values.count; ++key, row += values.row_step) {
      if (wait-- == 0) {
        PrefetchRows(upcoming, 1);
        wait = period - 1;
      }
      total += weights[key];
      if (weights[key] == 0) continue;
      Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD {
        const Vec value = Read(reinterpret_cast<const T*>(row) + column + v * kLanes, lanes);
        leaf[v] = hn::MulAdd(value, Splat(weights[key]), leaf[v]);
      });
    }
    Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD {
      const int64_t at = column + v * kLanes;
      sums.Set(0, at, hn::Add(hn::Mul(sums.Get(0, at), shrink), leaf[v]));
    });
  };
  constexpr int64_t kWide = std::min<int64_t>(64 / kLanes, 8);
  int64_t column = 0;
  for (; column + kWide * kLanes <= sums.columns; column += kWide * kLanes) {
    add.template operator()<kWide>(column, AllLanes{});
  }
  // Values without features still need the total.
  for (; column < std::max<int64_t>(sums.columns, 1); column += kLanes) {
    const FirstLanes lanes{static_cast<size_t>(std::min(sums.columns - column, kLanes))};
    add.template operator()<1>(column, lanes);
  }
  return total;
}

class FewQueries : QueryBlock {
 public:
  FewQueries(const AttentionShapes& shapes, TileArena& arena)
      : QueryBlock(shapes, arena),
        queries_(NewPerQuery(arena, shapes.key_width)),
        scores_(NewPerQuery(arena, std::min(shapes.keys, kTileKeys))),
        sums_(NewPerQuery(arena, shapes.value_width)),
        folds_(NewPerQuery(arena, kFoldRows)) {}

  // Turns to a stack, and returns the end of the keys that any of its queries sees.
  int64_t Start(const KernelContext& context, int64_t stack) {
    QueryBlock::Start(context, stack, 0, shapes_.queries);
    const int64_t most = EndOfKeys(count_);
    if (!masked()) return most;
    int64_t end = 0;
    for (int64_t key = 0; key < most; key += kTileKeys) {
      bool biased = false;
      const int64_t count = ReadMask(key, std::min(kTileKeys, most - key), 0, count_, biased);
      if (count == 0 && end > 0 && MaskRepeatsFrom(key, most)) break;
      if (count > 0) end = key + count;
    }
    return end;
  }

  void Run(const AttentionKernel& kernel, const KernelContext& context, int64_t stack) {
    const int64_t end = Start(context, stack);
    Runs first_keys = LeafOf(Input::kKeys, 0, end).Memory(shapes_.key_width, 0);
    PrefetchRows(first_keys, kTileKeys);
    Load(BlockIn(Input::kQueries), queries_);
    if (kernel.resumes) {
      Load(BlockIn(Input::kResult), sums_);
      Load(BlockIn(Input::kFolds), folds_);
    } else {
      Fill(sums_, 0);
      Fill(folds_, 0);
      for (int64_t r = 0; r < count_; ++r) folds_.Row(r)[kLargest] = kLowest;
    }
    for (int64_t key = 0; key < end && !context.stopped(); key += kTileKeys) AddLeaf(key, end);
    for (int64_t r = 0; r < count_; ++r) {
      const float factor = kernel.finishes ? Finish(kernel, r) : 1;
      Store(sums_.Rows(r, 1), BlockOut(0).Part(r, 1), StoreMode::kOverwrite, factor);
    }
    if (shapes_.outputs[1].size() > 0) Store(folds_, BlockOut(1));
  }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  Tile NewPerQuery(TileArena& arena, int64_t columns) const {
    return arena.New(std::min(shapes_.queries, kPanel), columns);
  }

  InputRows LeafOf(Input input, int64_t key, int64_t end) const {
    return KeysOf(shapes_.inputs[input], context_->input(input), key).Part(0, end - key);
  }

  // Returns whether the mask's tiles after the one at `key` are all equal to it. That finds the
  // unfilled end of a cache at the speed of comparing bytes.
  bool MaskRepeatsFrom(int64_t key, int64_t end) const {
    const InputRows rows = BlockIn(Input::kMask);
    if (shapes_.inputs[Input::kMask].strides[3] != 1 || key + kTileKeys >= end) return false;
    const int64_t size = SizeOf(rows.dtype);
    for (int64_t r = 0; r < (per_key_ ? 1 : count_); ++r) {
      const std::byte* tile = rows.At(r) + key * size;
      if (std::memcmp(tile, tile + kTileKeys * size, (end - key - kTileKeys) * size) != 0)
        return false;
    }
    return true;
  }

  // A cache seldom stays in the processor's own from one token to the next, so each pass prefetches
  // what the next one reads.
  void AddLeaf(int64_t key, int64_t end) {
    int64_t count = std::min(kTileKeys, end - key);
    bool biased = false;
    if (masked()) count = ReadMask(key, count, 0, count_, biased);
    if (count == 0) return;
    const InputRows values = LeafOf(Input::kValues, key, key + count);
    const int64_t next = std::min(key + kTileKeys, end);
    Runs next_keys = LeafOf(Input::kKeys, next, end).Memory(shapes_.key_width, 0);
    WithStorageType(values.dtype, [&]<class T>(T) HWY_ATTR {
      ScoreKeys<T>(queries_, LeafOf(Input::kKeys, key, key + count), shapes_.scale, scores_,
                   values.Memory(shapes_.value_width, 0));
      for (int64_t r = 0; r < count_; ++r) {
        const int64_t seen = std::min(count, EndOfKeys(r + 1) - key);
        if (seen <= 0) continue;
        float* fold = folds_.Row(r);
        const Vec before = Splat(fold[kLargest]);
        const Vec largest = Exponentiate(r, seen, biased, before);
        const Vec shrink = ExpBelow(before, largest);
        const float total = WeighValues<T>(scores_.Row(r), values.Part(0, seen), shrink,
                                           sums_.Rows(r, 1), next_keys, count_);
        fold[kLargest] = hn::GetLane(largest);
        fold[kSum] = hn::GetLane(hn::MulAdd(Splat(fold[kSum]), shrink, Splat(total)));
      }
    });
  }

  // Replaces a query's scores by exp(score - largest), and returns the largest one so far.
  HWY_INLINE Vec Exponentiate(int64_t r, int64_t count, bool biased, Vec largest) const {
    const Vec hidden = Splat(-kInfinity);
    for (int64_t j = 0; j < count; j += kLanes) {
      Vec score = scores_.Get(r, j);
      if (biased) {
        const Vec bias = mask_rows_.Get(per_key_ ? 0 : r, j);
        score = hn::IfThenElse(hn::Eq(bias, hidden), bias, hn::Add(score, bias));
      }
      score = hn::IfThenElse(hn::FirstN(kFloats, count - j), score, hidden);
      scores_.Set(r, j, score);
      largest = hn::Max(score, largest);
    }
    largest = hn::MaxOfLanes(kFloats, largest);
    for (int64_t j = 0; j < count; j += kLanes) {
      scores_.Set(r, j, ExpBelow(scores_.Get(r, j), largest));
    }
    return largest;
  }

  // Returns the factor that turns a query's sums into its result.
  float Finish(const AttentionKernel& kernel, int64_t r) const {
    float& total = folds_.Row(r)[kSum];
    if (kernel.clears_nan && std::isnan(total)) total = 0;
    if (total != 0) return 1 / total;
    Fill(sums_.Rows(r, 1), kernel.empty_is_nan ? std::numeric_limits<float>::quiet_NaN() : 0);
    return 1;
  }

  // Each of these has a row for each query.
  const Tile queries_;
  const Tile scores_;
  const Tile sums_;
  const Tile folds_;
};

inline KernelFn PrepareFewQueries(const AttentionKernel& kernel, const AttentionShapes& shapes) {
  return [=](const KernelContext& context) {
    // The mask decides the work, and that of the first stack stands for the others.
    TileArena first_arena(context.scratch<float>(0));
    const int64_t keys = FewQueries(shapes, first_arena).Start(context, 0);
    const int64_t grain = GrainFor(4 * keys * (shapes.key_width + shapes.value_width));
    context.ParallelFor(shapes.stacks, grain, [&](int64_t first, int64_t end, int lane) {
      TileArena arena(context.scratch<float>(lane));
      FewQueries queries(shapes, arena);
      for (int64_t stack = first; stack < end; ++stack) queries.Run(kernel, context, stack);
    });
  };
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
