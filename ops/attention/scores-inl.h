// Computes the masked scores of a block of queries, one tile at a time, for both directions.
#if defined(PLAIT_OPS_ATTENTION_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_ATTENTION_SCORES_INL_H_
#undef PLAIT_OPS_ATTENTION_SCORES_INL_H_
#else
#define PLAIT_OPS_ATTENTION_SCORES_INL_H_
#endif

#include <algorithm>
#include <array>

#include "plait/ops/attention/block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

class ScoreTiles : public QueryBlock {
 public:
  ScoreTiles(const AttentionShapes& shapes, TileArena& arena)
      : QueryBlock(shapes, arena),
        most_queries_(std::min(shapes.queries, shapes.block)),
        most_keys_(std::min(shapes.keys, kTileKeys)),
        queries_(NewPerQuery(arena, shapes.key_width)),
        keys_(arena.New(most_keys_, shapes.key_width)),
        values_(arena.New(most_keys_, shapes.value_width)),
        scores_(NewLikeScores(arena)),
        staging_(arena.New(kPanel, std::max({shapes.key_width, shapes.value_width, kTileKeys}))) {
    if (masked() && !per_key_) bias_ = NewLikeScores(arena);
  }

  // These return tiles with a column for each query of a block, or of a strip.
  Tile NewPerQuery(TileArena& arena, int64_t rows) const { return arena.New(rows, most_queries_); }
  Tile NewLikeScores(TileArena& arena) const {
    return arena.New(most_keys_, std::min(most_queries_, kStripQueries));
  }

  // Turns to the block of `count` queries from `begin` on. The caller then fills `queries()`.
  void Start(const KernelContext& context, int64_t stack, int64_t begin, int64_t count) {
    SelectBlock(context, stack, begin, count);
    loaded_ = -1;
  }

  // Returns the scores of the tile that starts at `key` with the strip that starts at the block's
  // query `strip`. Hidden ones are -inf. Any last rows that are known to be hidden are left out.
  Tile Compute(int64_t key, int64_t strip) {
    const int64_t width = std::min(kStripQueries, count_ - strip);
    int64_t count = std::clamp<int64_t>(EndOfKeys(strip + width) - key, 0, kTileKeys);
    bool biased = false;
    if (masked() && count > 0) count = ReadMask(key, count, strip, width, biased);
    const Tile scores = scores_.Rows(0, count).Columns(0, width);
    if (count == 0) return scores;
    LoadKeys(key);
    Multiply(keys_.Rows(0, count).Matrix(), queries_.Columns(strip, width), scores,
             /*accumulate=*/false, Upcoming());
    if (biased) AddBias(scores);
    if (shapes_.diagonal) HideLaterKeys(key, strip, scores);
    return scores;
  }

  // Hands out, one part for each product, the memory that will be needed after this tile of keys.
  Runs Upcoming() { return handed_out_ < Count(upcoming_) ? upcoming_[handed_out_++] : Runs{}; }

  Tile queries() const { return queries_; }
  Tile staging() const { return staging_; }
  // These describe the tile of the last scores. The keys are already scaled.
  Tile keys() const { return keys_; }
  Tile values() const { return values_; }
  bool finite_keys() const { return finite_keys_; }
  bool finite_values() const { return finite_values_; }

 private:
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

  const int64_t most_queries_;
  const int64_t most_keys_;
  const Tile queries_;  // It is transposed.
  const Tile keys_;
  const Tile values_;
  const Tile scores_;
  const Tile staging_;
  Tile bias_{};  // It holds the transpose of `mask_rows_`.

  int64_t loaded_ = -1;  // This is the first key of the tile that `keys_` and `values_` hold.
  std::array<Runs, 4> upcoming_{};
  int handed_out_ = 0;
  bool finite_keys_ = true;
  bool finite_values_ = true;
};

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
