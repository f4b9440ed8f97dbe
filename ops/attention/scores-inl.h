// Computes the masked scores of a block of queries, one tile at a time, for both directions.
#if defined(PLAIT_OPS_ATTENTION_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_ATTENTION_SCORES_INL_H_
#undef PLAIT_OPS_ATTENTION_SCORES_INL_H_
#else
#define PLAIT_OPS_ATTENTION_SCORES_INL_H_
#endif

#include <algorithm>
#include <array>

#include "plait/ops/attention/kernels.h"
#include "plait/ops/attention/tiles-inl.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/sum_order.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

// A tile of scores has a leaf of keys and a strip of queries. The strips of a block share each
// loaded tile of keys.
inline constexpr int64_t kTileKeys = kKeyLeaf;
inline constexpr int64_t kStripQueries = kQueryLeaf;

enum FoldRow : uint8_t { kLargest, kSum, kFoldRows };

// A stack is the queries of `heads` neighbouring heads of one item of the batch.
struct AttentionShapes : AttentionParameters, Signature {
  AttentionShapes(const AttentionParameters& parameters, const Signature& signature,
                  bool stacks_heads = true)
      : AttentionParameters(parameters),
        Signature(signature),
        heads_per_key(inputs[kQueries].shape[1] / inputs[kKeys].shape[1]),
        heads(stacks_heads ? heads_per_key : 1),
        stacks(inputs[kQueries].Leading(2).size() / heads),
        queries(inputs[kQueries].shape[2] * heads),
        keys(inputs[kKeys].shape[2]),
        key_width(inputs[kKeys].shape[3]),
        value_width(inputs[kValues].shape[3]),
        block(QueryBlockFor(std::max(key_width, value_width))) {}

  int64_t heads_per_key, heads, stacks;
  int64_t queries;  // It counts those of one stack.
  int64_t keys, key_width, value_width;
  int64_t block;  // A block has at most this many queries.
};

class ScoreTiles {
 public:
  using Input = AttentionParameters::Input;

  ScoreTiles(const AttentionShapes& shapes, TileArena& arena)
      : shapes_(shapes),
        most_queries_(std::min(shapes.queries, shapes.block)),
        most_keys_(std::min(shapes.keys, kTileKeys)),
        queries_(NewPerQuery(arena, shapes.key_width)),
        keys_(arena.New(most_keys_, shapes.key_width)),
        values_(arena.New(most_keys_, shapes.value_width)),
        scores_(NewLikeScores(arena)),
        staging_(arena.New(kPanel, std::max({shapes.key_width, shapes.value_width, kTileKeys}))) {
    if (shapes.queries <= kPanel / 2) transposed_keys_ = arena.New(shapes.key_width, most_keys_);
    const Layout& mask = shapes.inputs[Input::kMask];
    if (mask.size() == 0) return;
    const bool same_for_heads = shapes.heads == 1 || mask.strides[1] == 0;
    per_key_ = same_for_heads && (mask.shape[2] == 1 || mask.strides[2] == 0);
    mask_rows_ = arena.New(per_key_ ? 1 : scores_.columns, most_keys_);
    if (!per_key_) bias_ = NewLikeScores(arena);
    widen_mask_ = Casting(mask.dtype, DType::kF32);
  }

  // These return tiles with a column for each query of a block, or of a strip.
  Tile NewPerQuery(TileArena& arena, int64_t rows) const { return arena.New(rows, most_queries_); }
  Tile NewLikeScores(TileArena& arena) const {
    return arena.New(most_keys_, std::min(most_queries_, kStripQueries));
  }

  // Turns to the block of `count` queries from `begin` on. The caller then fills `queries()`.
  void Start(const KernelContext& context, int64_t stack, int64_t begin, int64_t count) {
    const int64_t all_heads = shapes_.inputs[Input::kQueries].shape[1];
    context_ = &context;
    item_ = stack * shapes_.heads / all_heads;
    head_ = stack * shapes_.heads % all_heads;
    begin_ = begin;
    count_ = count;
    loaded_ = -1;
  }

  // These locate the block's rows in an operand that has a row for each query.
  InputRows BlockIn(int input) const {
    return Locate(shapes_.inputs[input], context_->input(input), head_, shapes_.heads, begin_,
                  count_);
  }
  OutputRows BlockOut(int output) const {
    return Locate(shapes_.outputs[output], context_->output(output), head_, shapes_.heads, begin_,
                  count_);
  }
  // This locates a tile's rows in an operand that has a row for each key.
  template <class Byte>
  RowRange<Byte> KeysOf(const Layout& layout, Byte* first, int64_t key) const {
    return Locate(layout, first, head_ / shapes_.heads_per_key, 1, key,
                  std::min(kTileKeys, shapes_.keys - key));
  }

  // Returns the end of the keys that the causal mask lets the block's first `count` queries see.
  int64_t EndOfKeys(int64_t count) const {
    if (!shapes_.diagonal) return shapes_.keys;
    const int64_t last = (begin_ + count - 1) / shapes_.heads;
    return std::clamp<int64_t>(last + *shapes_.diagonal + 1, 0, shapes_.keys);
  }

  // Returns the scores of the tile that starts at `key` with the strip that starts at the block's
  // query `strip`. Hidden ones are -inf. Any last rows that are known to be hidden are left out.
  Tile Compute(int64_t key, int64_t strip) {
    const int64_t width = std::min(kStripQueries, count_ - strip);
    int64_t count = std::clamp<int64_t>(EndOfKeys(strip + width) - key, 0, kTileKeys);
    bool biased = false;
    if (widen_mask_ != nullptr && count > 0) count = ReadMask(key, count, strip, width, biased);
    const Tile scores = scores_.Rows(0, count).Columns(0, width);
    if (count == 0) return scores;
    LoadKeys(key);
    if (narrow()) {
      Transpose(keys_.Rows(0, count), transposed_keys_);
      MultiplyNarrow(transposed_keys_, queries_.Columns(strip, width), scores, staging_);
    } else {
      Multiply(keys_.Rows(0, count).Matrix(), queries_.Columns(strip, width), scores,
               /*accumulate=*/false, Upcoming());
    }
    if (biased) AddBias(scores);
    if (shapes_.diagonal) HideLaterKeys(key, strip, scores);
    return scores;
  }

  // Hands out, one part for each product, the memory that will be needed after this tile of keys.
  Runs Upcoming() { return handed_out_ < Count(upcoming_) ? upcoming_[handed_out_++] : Runs{}; }

  // Returns whether a stack has only a few queries, as it has while a model generates text.
  bool narrow() const { return shapes_.queries <= kLanes / 2; }

  Tile queries() const { return queries_; }
  Tile staging() const { return staging_; }
  // These describe the tile of the last scores. The keys are already scaled.
  Tile keys() const { return keys_; }
  Tile values() const { return values_; }
  bool finite_keys() const { return finite_keys_; }
  bool finite_values() const { return finite_values_; }

 private:
  template <class Byte>
  RowRange<Byte> Locate(const Layout& layout, Byte* first, int64_t head, int64_t heads,
                        int64_t begin, int64_t count) const {
    const auto step = [&](int axis) { return layout.strides[axis] * SizeOf(layout.dtype); };
    return {layout.dtype, first + item_ * step(0) + head * step(1), heads, step(1), step(2), begin,
            count};
  }

  void LoadKeys(int64_t key) {
    if (loaded_ == key) return;
    loaded_ = key;
    const auto rows = [&](Input input, int64_t first) {
      return KeysOf(shapes_.inputs[input], context_->input(input), first)
          .Part(0, EndOfKeys(count_) - first);
    };
    finite_keys_ = Load(rows(Input::kKeys, key), keys_, shapes_.scale);
    finite_values_ = Load(rows(Input::kValues, key), values_);

    // After the last tile, the results are stored, and the thread most likely takes the next head.
    const bool last = key + kTileKeys >= EndOfKeys(count_);
    const int64_t next = last ? 0 : key + kTileKeys;
    const bool is_forward = Count(shapes_.inputs) <= Input::kResultGradient;
    upcoming_ = {rows(Input::kKeys, next).Memory(shapes_.key_width, last ? 1 : 0),
                 rows(Input::kValues, next).Memory(shapes_.value_width, last ? 1 : 0),
                 last ? BlockIn(Input::kQueries).Memory(shapes_.key_width, 1) : Runs{},
                 last && is_forward ? BlockOut(0).Memory(shapes_.value_width, 0) : Runs{}};
    handed_out_ = 0;
  }

  // Reads the mask as a bias, and returns how many of the keys are worth multiplying.
  int64_t ReadMask(int64_t key, int64_t count, int64_t strip, int64_t width, bool& biased) {
    const InputRows from = BlockIn(Input::kMask).Part(strip, per_key_ ? 1 : width);
    const Tile rows = mask_rows_.Rows(0, from.count).Columns(0, count);
    const int64_t step = shapes_.inputs[Input::kMask].strides[3] * SizeOf(from.dtype);
    for (int64_t i = 0; i < rows.rows; ++i) {
      const std::byte* row = from.At(i) + key * step;
      if (step == 1) {
        ForEachVector(0, count, [&](int64_t j, auto lanes) PLAIT_SIMD {
          const auto bytes = LoadBits(reinterpret_cast<const uint8_t*>(row) + j, lanes);
          rows.Set(i, j,
                   hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes)));
        });
      } else {
        widen_mask_(row, step, reinterpret_cast<std::byte*>(rows.Row(i)), sizeof(float), count);
      }
    }
    const bool hides = !IsFloat(from.dtype);
    int64_t end = 0;
    for (int64_t j = 0; j < count; j += kLanes) {
      Mask seen = hn::MaskFalse(kFloats);
      Mask changed = seen;
      for (int64_t i = 0; i < rows.rows; ++i) {
        Vec bias = rows.Get(i, j);
        const Mask nonzero = Differs(bias, 0);
        if (hides) rows.Set(i, j, bias = hn::IfThenElseZero(nonzero, Splat(-kInfinity)));
        seen = hn::Or(seen, Differs(bias, -kInfinity));
        changed = hn::Or(changed, nonzero);
      }
      const Mask exist = hn::FirstN(kFloats, count - j);
      const intptr_t last = hn::FindLastTrue(kFloats, hn::And(seen, exist));
      if (last >= 0) end = j + last + 1;
      biased = biased || !hn::AllFalse(kFloats, hn::And(changed, exist));
    }
    return end;
  }

  void AddBias(Tile scores) const {
    if (!per_key_) {
      ClearRowsFrom(scores.columns, mask_rows_);
      Transpose(mask_rows_.Rows(0, scores.columns).Columns(0, scores.rows), bias_);
    }
    const Tile biases = bias_;
    const float* of_keys = per_key_ ? mask_rows_.first : nullptr;
    for (int64_t i = 0; i < scores.rows; ++i) {
      if (of_keys != nullptr && of_keys[i] == 0) continue;
      for (int64_t j = 0; j < scores.columns; j += kLanes) {
        const Vec bias = of_keys != nullptr ? Splat(of_keys[i]) : biases.Get(i, j);
        scores.Set(
            i, j,
            hn::IfThenElse(hn::Eq(bias, Splat(-kInfinity)), bias, hn::Add(scores.Get(i, j), bias)));
      }
    }
  }

  // The queries that come too early to see a key are the first lanes of its row.
  void HideLaterKeys(int64_t key, int64_t strip, Tile scores) const {
    const int64_t first_position = key - shapes_.diagonal.value_or(0);
    for (int64_t i = scores.rows - 1; i >= 0; --i) {
      const int64_t early = (first_position + i) * shapes_.heads - begin_ - strip;
      if (early <= 0) return;
      for (int64_t j = 0; j < early; j += kLanes) {
        const Mask hidden = hn::FirstN(kFloats, early - j);
        scores.Set(i, j, hn::IfThenElse(hidden, Splat(-kInfinity), scores.Get(i, j)));
      }
    }
  }

  const AttentionShapes& shapes_;
  const int64_t most_queries_;
  const int64_t most_keys_;
  const Tile queries_;  // It is transposed.
  const Tile keys_;
  const Tile values_;
  const Tile scores_;
  const Tile staging_;
  Tile transposed_keys_{};

  Converter widen_mask_ = nullptr;
  bool per_key_ = false;  // All the queries of a stack have the same mask, as with padding.
  Tile mask_rows_{};
  Tile bias_{};  // It holds the transpose of `mask_rows_`.

  const KernelContext* context_ = nullptr;
  int64_t item_ = 0, head_ = 0, begin_ = 0, count_ = 0;
  int64_t loaded_ = -1;  // This is the first key of the tile that `keys_` and `values_` hold.
  std::array<Runs, 4> upcoming_{};
  int handed_out_ = 0;
  bool finite_keys_ = true;
  bool finite_values_ = true;
};

// Returns the scratch memory that a class of tiles takes.
template <class Tiles>
int64_t BytesOf(const AttentionShapes& shapes) {
  TileArena arena;
  const Tiles tiles(shapes, arena);
  return arena.bytes();
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
