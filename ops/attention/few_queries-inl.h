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

// The kernels work on this many queries at once. Those that do not exist are zeros.
inline constexpr int64_t kQueriesAtOnce = 4;

// These are a leaf's keys or values. A model's weights evict them from the processor's caches
// between two tokens, so each load prefetches a later row.
template <class T>
struct StreamedRows {
  static constexpr int64_t kAhead = 16;

  // `rest` has the rows from the leaf's first to the last that will be read.
  StreamedRows(InputRows rest, int64_t in_leaf)
      : first(reinterpret_cast<const T*>(rest.At(0))),
        step(rest.row_step / SizeOf(rest.dtype)),
        count(in_leaf),
        left(rest.count) {}

  // Returns how many bytes ahead to prefetch while reading the rows before `end`.
  int64_t AheadOf(int64_t end) const {
    return std::clamp<int64_t>(left - end, 0, kAhead) * step * int64_t{sizeof(T)};
  }

  const T* first;
  int64_t step, count, left;
};

// Sets row r of `scores` to the products of query r with the scaled keys.
template <class T>
HWY_FLATTEN void ScoreKeys(Tile queries, StreamedRows<T> keys, float scale, Tile scores) {
  for (int64_t key = 0; key < keys.count; key += kLanes) {
    const int64_t last = (std::min(kLanes, keys.count - key) - 1) * keys.step;
    const int64_t ahead = keys.AheadOf(key + kLanes);
    // A cache's rows have no gaps, so it is prefetched in the order of its addresses.
    const T* later = keys.first + key * keys.step;
    std::array<Vec, kQueriesAtOnce> sums;
    Unrolled<kQueriesAtOnce>([&](int64_t r) PLAIT_SIMD { sums[r] = hn::Zero(kFloats); });
    ForEachVector(0, queries.columns, [&](int64_t feature, auto lanes) PLAIT_SIMD {
      const T* corner = keys.first + key * keys.step + feature;
      std::array<Vec, kLanes> square;
      Unrolled<kLanes>([&](int64_t i) PLAIT_SIMD {
        PrefetchAt(later + i * kLanes, ahead);
        square[i] = hn::Mul(Read(corner + std::min(i * keys.step, last), lanes), Splat(scale));
      });
      later += kLanes * kLanes;
      TransposeSquare(square);
      Unrolled<kLanes>([&](int64_t i) PLAIT_SIMD {
        Unrolled<kQueriesAtOnce>([&](int64_t r) PLAIT_SIMD {
          sums[r] = hn::MulAdd(square[i], Splat(queries.Row(r)[feature + i]), sums[r]);
        });
      });
    });
    Unrolled<kQueriesAtOnce>([&](int64_t r) PLAIT_SIMD { scores.Set(r, key, sums[r]); });
  }
}

// Adds the weighted values to kVectors vectors of each row of `sums`. A weight of 0 must hide even
// a value that is not finite. That is slower, so a wider strip gives up if it meets such a value,
// and returns false.
template <int64_t kVectors, class T, class Lanes>
HWY_FLATTEN bool AddStrip(Tile weights, StreamedRows<T> values, int64_t column, Lanes lanes,
                          Tile sums) {
  constexpr int64_t kSums = kQueriesAtOnce * kVectors;
  std::array<Vec, kSums> leaf;
  Unrolled<kSums>([&](int64_t i) PLAIT_SIMD { leaf[i] = hn::Zero(kFloats); });
  for (int64_t key = 0; key < values.count; ++key) {
    const T* row = values.first + key * values.step + column;
    std::array<Vec, kVectors> value;
    Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD {
      PrefetchAt(row + v * kLanes, values.AheadOf(key + 1));
      value[v] = Read(row + v * kLanes, lanes);
    });
    Unrolled<kSums>([&](int64_t i) PLAIT_SIMD {
      const float weight = weights.Row(i / kVectors)[key];
      if (kVectors > 1 || weight != 0) {
        leaf[i] = hn::MulAdd(value[i % kVectors], Splat(weight), leaf[i]);
      }
    });
  }
  // Any value that is not finite has reached the first query's sums.
  Vec differences = hn::Zero(kFloats);
  Unrolled<kVectors>(
      [&](int64_t v) PLAIT_SIMD { differences = hn::Or(differences, hn::Sub(leaf[v], leaf[v])); });
  if (kVectors > 1 && !hn::AllFalse(kFloats, hn::IsNaN(differences))) return false;
  Unrolled<kSums>([&](int64_t i) PLAIT_SIMD {
    const int64_t at = column + i % kVectors * kLanes;
    sums.Set(i / kVectors, at, hn::Add(sums.Get(i / kVectors, at), leaf[i]));
  });
  return true;
}

template <class T>
void AddWeightedValues(Tile weights, StreamedRows<T> values, Tile sums) {
  constexpr int64_t kWide = kLanes == kPanel ? 4 : 2;
  int64_t column = 0;
  while (column + kWide * kLanes <= sums.columns &&
         AddStrip<kWide>(weights, values, column, AllLanes{}, sums)) {
    column += kWide * kLanes;
  }
  for (; column < sums.columns; column += kLanes) {
    const FirstLanes lanes{static_cast<size_t>(std::min(sums.columns - column, kLanes))};
    AddStrip<1>(weights, values, column, lanes, sums);
  }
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
    SelectBlock(context, stack, 0, shapes_.queries);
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
    for (const Input input : {Input::kKeys, Input::kValues}) PrefetchStart(input, end);
    for (const Tile& tile : {queries_, sums_, folds_}) Fill(tile, 0);
    Load(BlockIn(Input::kQueries), queries_);
    if (kernel.resumes) {
      Load(BlockIn(Input::kResult), sums_);
      Load(BlockIn(Input::kFolds), folds_);
    } else {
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
    return arena.New(RoundUp(std::min(shapes_.queries, kPanel), kQueriesAtOnce), columns);
  }

  InputRows RowsFrom(Input input, int64_t key, int64_t end) const {
    InputRows rows = KeysOf(shapes_.inputs[input], context_->input(input), key);
    rows.count = end - key;
    return rows;
  }

  void PrefetchStart(Input input, int64_t end) const {
    const InputRows rows = RowsFrom(input, 0, std::min(end, StreamedRows<float>::kAhead));
    const int64_t bytes = shapes_.inputs[input].shape[3] * SizeOf(rows.dtype);
    for (int64_t i = 0; i < rows.count; ++i) {
      for (int64_t at = 0; at < bytes; at += kAlignment) PrefetchAt(rows.At(i), at);
    }
  }

  // Returns whether the mask's tiles after the one at `key` are all equal to it. That finds the
  // unfilled end of a cache at the speed of comparing bytes.
  bool MaskRepeatsFrom(int64_t key, int64_t end) const {
    const InputRows rows = BlockIn(Input::kMask);
    if (shapes_.inputs[Input::kMask].strides[3] != 1 || key + kTileKeys >= end) return false;
    const int64_t size = SizeOf(rows.dtype);
    for (int64_t r = 0; r < (per_key_ ? 1 : count_); ++r) {
      const std::byte* tile = rows.At(r) + key * size;
      if (std::memcmp(tile, tile + kTileKeys * size, (end - key - kTileKeys) * size) != 0) {
        return false;
      }
    }
    return true;
  }

  void AddLeaf(int64_t key, int64_t end) {
    int64_t count = std::min(kTileKeys, end - key);
    bool biased = false;
    if (masked()) count = ReadMask(key, count, 0, count_, biased);
    if (count == 0) return;
    WithStorageType(shapes_.inputs[Input::kKeys].dtype, [&]<class T>(T) HWY_ATTR {
      const StreamedRows<T> keys(RowsFrom(Input::kKeys, key, end), count);
      const StreamedRows<T> values(RowsFrom(Input::kValues, key, end), count);
      for (int64_t first = 0; first < count_; first += kQueriesAtOnce) {
        const auto own = [&](Tile tile) { return tile.Rows(first, kQueriesAtOnce); };
        ScoreKeys(own(queries_), keys, shapes_.scale, own(scores_));
        Exponentiate(first, key, count, biased);
        AddWeightedValues(own(scores_), values, own(sums_));
      }
    });
  }

  // Replaces the scores of the queries from `first` on by exp(score - largest), and folds them into
  // their log-sum-exps. Their earlier sums shrink to match.
  HWY_NOINLINE void Exponentiate(int64_t first, int64_t key, int64_t count, bool biased) const {
    const int64_t end = std::min(first + kQueriesAtOnce, count_);
    std::array<float, kQueriesAtOnce> shrinks{};
    for (int64_t r = first; r < end; ++r) {
      float* fold = folds_.Row(r);
      const Vec before = Splat(fold[kLargest]);
      const Vec largest = hn::Max(before, ApplyMasks(r, count, EndOfKeys(r + 1) - key, biased));
      for (int64_t j = 0; j < count; j += kLanes) {
        scores_.Set(r, j, ExpBelow(scores_.Get(r, j), largest));
      }
      const Vec shrink = ExpBelow(before, largest);
      for (int64_t j = 0; j < sums_.columns; j += kLanes) {
        sums_.Set(r, j, hn::Mul(sums_.Get(r, j), shrink));
      }
      fold[kLargest] = hn::GetLane(largest);
      shrinks[r - first] = hn::GetLane(shrink);
    }
    std::array<float, kQueriesAtOnce> totals{};
    for (int64_t j = 0; j < count; ++j) {
      Unrolled<kQueriesAtOnce>([&](int64_t r)
                                   PLAIT_SIMD { totals[r] += scores_.Row(first + r)[j]; });
    }
    for (int64_t r = first; r < end; ++r) {
      float* fold = folds_.Row(r);
      fold[kSum] = hn::GetLane(
          hn::MulAdd(Splat(fold[kSum]), Splat(shrinks[r - first]), Splat(totals[r - first])));
    }
  }

  // Applies the masks to a query's scores, of which it may see `seen`, and returns the largest.
  HWY_INLINE Vec ApplyMasks(int64_t r, int64_t count, int64_t seen, bool biased) const {
    const Vec hidden = Splat(-kInfinity);
    Vec largest = hidden;
    for (int64_t j = 0; j < count; j += kLanes) {
      Vec score = scores_.Get(r, j);
      if (biased) {
        const Vec bias = mask_rows_.Get(per_key_ ? 0 : r, j);
        score = hn::IfThenElse(hn::Eq(bias, hidden), bias, hn::Add(score, bias));
      }
      const int64_t lanes = std::clamp<int64_t>(std::min(count, seen) - j, 0, kLanes);
      score = hn::IfThenElse(hn::FirstN(kFloats, lanes), score, hidden);
      scores_.Set(r, j, score);
      largest = hn::Max(score, largest);
    }
    return hn::MaxOfLanes(kFloats, largest);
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
