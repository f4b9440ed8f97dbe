// Each lane works on a row of its own.
#include "plait/ops/quantize/choose.h"

#include "plait/ops/quantize/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/quantize/choose.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Floats> kInts;
constexpr int64_t kTileSize = kTileRows * kTileColumns;

HWY_INLINE Vec WeightAt(const float* panel, int64_t column) {
  return Read(panel + column * kTileRows, AllLanes{});
}

struct Range {
  // The range includes 0.
  HWY_INLINE Range(const float* panel, int64_t columns) {
    for (int64_t k = 0; k < columns; ++k) {
      lowest = hn::Min(lowest, WeightAt(panel, k));
      highest = hn::Max(highest, WeightAt(panel, k));
      zero_or_nan = hn::MulAdd(WeightAt(panel, k), Splat(0), zero_or_nan);
    }
  }

  Vec lowest = Splat(-kLeastMagnitude);
  Vec highest = Splat(0);
  Vec zero_or_nan = Splat(0);
};

// The values that integers stand for.
template <int kBits>
struct Levels {
  HWY_INLINE Levels(Vec scale, Vec zero_point)
      : per_unit(hn::Div(Splat(1), scale)),
        least(hn::Neg(zero_point)),
        most(hn::Sub(Splat((1 << kBits) - 1), zero_point)) {}

  // Returns the nearest integer less the zero point.
  HWY_INLINE Vec Nearest(Vec weight) const {
    return hn::Round(hn::Clamp(hn::Mul(weight, per_unit), least, most));
  }

  HWY_INLINE void WriteTile(const float* panel, uint8_t* tile) const {
    constexpr int kInWord = kTileColumns / kBits;
    for (int64_t line = 0; line < kBits; ++line) {
      auto words = hn::Zero(kInts);
      for (int i = 0; i < kInWord; ++i) {
        const Vec value = hn::Sub(Nearest(WeightAt(panel, line * kInWord + i)), least);
        words = hn::Or(words, hn::ShiftLeftSame(hn::NearestInt(value), ShiftInWord(i)));
      }
      hn::StoreU(words, kInts, reinterpret_cast<int32_t*>(tile + line * kLineBytes));
    }
  }

  Vec per_unit, least, most;
};

void Int8(const float* panel, int64_t tiles, uint8_t* values, float* scales) {
  for (int64_t row = 0; row < kTileRows; row += kLanes) {
    const Range range(panel + row, tiles * kTileColumns);
    const Vec scale = hn::Div(hn::Max(hn::Neg(range.lowest), range.highest), Splat(127));
    Write(hn::Add(scale, range.zero_or_nan), scales + row, AllLanes{});
    const Levels<8> levels(scale, Splat(128));
    for (int64_t t = 0; t < tiles; ++t) {
      levels.WriteTile(panel + t * kTileSize + row, values + t * 8 * kLineBytes + row * kWordBytes);
    }
  }
}

// Tries grids with about 15 steps across the range. Given a grid's integers q, the best scale is
// w.q / q.q, and it leaves the squared error w.w - (w.q)^2 / q.q. Sums are in units of the range,
// where they can neither overflow nor vanish.
HWY_INLINE void SearchInt4(const float* panel, const Range& range, Vec& scale, Vec& zero_point) {
  constexpr int kGrids = 12;
  const Vec width = hn::Sub(range.highest, range.lowest);
  const Vec per_width = hn::Div(Splat(1), width);
  const Vec middle = hn::MulAdd(range.lowest, per_width, Splat(0.5F));
  Vec best = Splat(-1);
  for (int grid = 0; grid < kGrids; ++grid) {
    const Vec steps = Splat(14.1F + 0.3F * static_cast<float>(grid));
    const Vec zero =
        hn::Round(hn::Clamp(hn::NegMulAdd(middle, steps, Splat(7.5F)), Splat(0), Splat(15)));
    const Levels<4> levels(hn::Div(width, steps), zero);
    Vec wq = Splat(0);
    Vec qq = Splat(kLeastMagnitude);
    for (int64_t k = 0; k < kTileColumns; ++k) {
      const Vec q = levels.Nearest(WeightAt(panel, k));
      wq = hn::MulAdd(hn::Mul(WeightAt(panel, k), per_width), q, wq);
      qq = hn::MulAdd(q, q, qq);
    }
    const Vec fitted = hn::Div(wq, qq);
    const Mask better = hn::Gt(hn::Mul(fitted, wq), best);
    best = hn::IfThenElse(better, hn::Mul(fitted, wq), best);
    scale = hn::IfThenElse(better, hn::Mul(fitted, width), scale);
    zero_point = hn::IfThenElse(better, zero, zero_point);
  }
}

void Int4(const float* panel, int64_t tiles, uint8_t* values, uint16_t* scales,
          uint8_t* zero_points) {
  constexpr hn::Rebind<uint8_t, Floats> kBytes;
  for (int64_t at = 0; at < tiles * kTileRows; at += kLanes) {
    const int64_t t = at / kTileRows;
    const int64_t row = at % kTileRows;
    const float* weights = panel + t * kTileSize + row;
    const Range range(weights, kTileColumns);
    Vec scale = Splat(0);
    Vec zero_point = Splat(0);
    SearchInt4(weights, range, scale, zero_point);
    auto* stored = reinterpret_cast<hwy::bfloat16_t*>(scales + at);
    Write(hn::Add(scale, range.zero_or_nan), stored, AllLanes{});
    hn::StoreU(hn::DemoteTo(kBytes, hn::NearestInt(zero_point)), kBytes, zero_points + at);
    Levels<4>(hn::Max(Read(stored, AllLanes{}), Splat(kLeastMagnitude)), zero_point)
        .WriteTile(weights, values + t * 4 * kLineBytes + row * kWordBytes);
  }
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal::cpu {

HWY_EXPORT(Int8);
HWY_EXPORT(Int4);

void ChooseInt8(const float* panel, int64_t tiles, uint8_t* values, float* scales) {
  HWY_DYNAMIC_DISPATCH(Int8)(panel, tiles, values, scales);
}

void ChooseInt4(const float* panel, int64_t tiles, uint8_t* values, uint16_t* scales,
                uint8_t* zero_points) {
  HWY_DYNAMIC_DISPATCH(Int4)(panel, tiles, values, scales, zero_points);
}

}  // namespace plait::internal::cpu
#endif
