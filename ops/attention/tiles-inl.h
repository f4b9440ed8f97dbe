// Provides the tiles that attention's CPU kernels work on.
//
// A tile of scores is held transposed, with a row for each key and a lane for each query. A softmax
// then never crosses lanes, so a query's result depends neither on its neighbours nor on the width
// of a vector, and keys and values are multiplied in the layout in which they are stored.
#if defined(PLAIT_OPS_ATTENTION_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_ATTENTION_TILES_INL_H_
#undef PLAIT_OPS_ATTENTION_TILES_INL_H_
#else
#define PLAIT_OPS_ATTENTION_TILES_INL_H_
#endif

#include <algorithm>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

// This is an f32 matrix in scratch memory, whose sides are padded to whole panels.
struct Tile {
  float* Row(int64_t row) const { return first + row * step; }
  Tile Rows(int64_t begin, int64_t count) const { return {Row(begin), count, columns, step}; }
  Tile Columns(int64_t begin, int64_t count) const { return {first + begin, rows, count, step}; }
  StridedMatrix Matrix() const { return {first, rows, columns, step, 1}; }
  StridedMatrix Transposed() const { return {first, columns, rows, 1, step}; }

  Vec Get(int64_t row, int64_t column) const { return hn::Load(kFloats, Row(row) + column); }
  void Set(int64_t row, int64_t column, Vec value) const {
    hn::Store(value, kFloats, Row(row) + column);
  }

  float* first;
  int64_t rows, columns, step;
};

// Cuts tiles from a thread's scratch memory. If that is null, it only counts their bytes.
class TileArena {
 public:
  explicit TileArena(float* memory = nullptr) : memory_(memory) {}

  Tile New(int64_t rows, int64_t columns) {
    // An odd number of cache lines keeps a column's elements out of each other's cache sets.
    const Tile tile{memory_ == nullptr ? nullptr : memory_ + used_, rows, columns,
                    (CeilDiv(columns, kPanel) | 1) * kPanel};
    used_ += RoundUp(rows, kPanel) * tile.step;
    return tile;
  }

  int64_t bytes() const { return used_ * SizeOf(DType::kF32); }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// Locates some rows of an operand. Heads that share a key head have their rows interleaved, so that
// they fill the lanes together: row r is that of position r / heads and head r % heads.
template <class Byte>
struct RowRange {
  Byte* At(int64_t index) const {
    const int64_t row = begin + index;
    return first + (heads == 1 ? row * row_step : row / heads * row_step + row % heads * head_step);
  }

  RowRange Part(int64_t from, int64_t most) const {
    RowRange part = *this;
    part.begin += from;
    part.count = std::min(most, count - from);
    return part;
  }

  // Returns the memory of rows of `width` elements, in the head that is `ahead` further on.
  Runs Memory(int64_t width, int64_t ahead) const {
    return {reinterpret_cast<uintptr_t>(At(0)) + ahead * head_step, heads == 1 ? count : 0,
            width * SizeOf(dtype), row_step};
  }

  RowRange<const Byte> ForReading() const {
    return {dtype, first, heads, head_step, row_step, begin, count};
  }

  DType dtype;
  Byte* first;
  int64_t heads;
  int64_t head_step, row_step;  // These are in bytes.
  int64_t begin, count;
};

using InputRows = RowRange<const std::byte>;
using OutputRows = RowRange<std::byte>;

// Unlike Highway's Ne, this is true for NaN.
HWY_INLINE Mask Differs(Vec x, float value) { return hn::Not(hn::Eq(x, Splat(value))); }

inline void Fill(Tile tile, float value) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; j += kLanes) tile.Set(i, j, Splat(value));
  }
}

// Fills the rest of the tile's last panel of rows with zeros, which are never slow to work on.
inline void ClearRowsFrom(int64_t row, Tile tile) {
  Fill(tile.Rows(row, RoundUp(row, kPanel) - row), 0);
}

// Loads the rows times a factor, and returns whether all the results are finite.
inline bool Load(InputRows rows, Tile to, float factor = 1) {
  return WithStorageType(rows.dtype, [=]<class T>(T) HWY_ATTR {
    Vec differences = hn::Zero(kFloats);
    for (int64_t i = 0; i < rows.count; ++i) {
      const auto* from = reinterpret_cast<const T*>(rows.At(i));
      ForEachVector(0, to.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
        const Vec value = hn::Mul(Read(from + j, lanes), Splat(factor));
        to.Set(i, j, value);
        differences = hn::Or(differences, hn::Sub(value, value));
      });
    }
    return hn::AllFalse(kFloats, hn::IsNaN(differences));
  });
}

enum class StoreMode : uint8_t { kOverwrite, kAdd };

inline void Store(Tile from, OutputRows rows, StoreMode how = StoreMode::kOverwrite,
                  float factor = 1) {
  WithStorageType(rows.dtype, [=]<class T>(T) HWY_ATTR {
    for (int64_t i = 0; i < rows.count; ++i) {
      auto* to = reinterpret_cast<T*>(rows.At(i));
      ForEachVector(0, from.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
        const Vec value = hn::Mul(from.Get(i, j), Splat(factor));
        Write(how == StoreMode::kAdd ? hn::Add(Read(to + j, lanes), value) : value, to + j, lanes);
      });
    }
  });
}

inline void Transpose(Tile from, Tile to) {
  cpu::Transpose(
      {from.first, RoundUp(from.rows, kPanel), RoundUp(from.columns, kPanel), from.step, 1},
      to.first, to.step);
}

// These two move each row of an operand to or from a column, a panel of rows at a time.
inline void LoadTransposed(InputRows rows, Tile to, Tile staging) {
  staging = staging.Rows(0, kPanel).Columns(0, to.rows);
  for (int64_t i = 0; i < rows.count; i += kPanel) {
    const InputRows part = rows.Part(i, kPanel);
    Load(part, staging);
    ClearRowsFrom(part.count, staging);
    Transpose(staging, to.Columns(i, kPanel));
  }
}

inline void StoreTransposed(Tile from, OutputRows rows, Tile staging) {
  for (int64_t i = 0; i < rows.count; i += kPanel) {
    Transpose(from.Columns(i, kPanel), staging);
    Store(staging.Columns(0, from.rows), rows.Part(i, kPanel));
  }
}

// Computes c = a b, or adds that to c. It prefetches `next` meanwhile.
inline void Multiply(const StridedMatrix& a, Tile b, Tile c, bool accumulate = false,
                     const Runs& next = {}) {
  if (a.rows == 0 || c.columns == 0) return;
  if (a.columns == 0 && !accumulate) Fill(c, 0);
  if (a.columns == 0) return;
  MultiplyPanels(
      {a, b.first, RoundUp(c.columns, kLanes), c.first, c.step, accumulate, b.step, 0, {}, next});
}

// Adds a b to c, where one side holds weights. A weight of 0 must hide even infinity and NaN, so
// unless the other side is `finite`, a slower loop leaves such terms out of the same sums.
inline void AddWeighted(const StridedMatrix& a, Tile b, Tile c, bool finite,
                        const Runs& next = {}) {
  if (finite) return Multiply(a, b, c, /*accumulate=*/true, next);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < c.columns; j += kLanes) {
      Vec sum = hn::Zero(kFloats);
      for (int64_t k = 0; k < a.columns; ++k) {
        const float factor = a.first[i * a.row_step + k * a.column_step];
        if (factor == 0) continue;
        const Vec other = b.Get(k, j);
        sum = hn::IfThenElse(hn::Eq(other, hn::Zero(kFloats)), sum,
                             hn::MulAdd(Splat(factor), other, sum));
      }
      c.Set(i, j, hn::Add(c.Get(i, j), sum));
    }
  }
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
