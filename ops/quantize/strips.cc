// This file alone gains from VNNI, so it alone is also compiled for the target that has it.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR)

#include "plait/ops/quantize/strips.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/quantize/strips.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<Floats> kInts;
constexpr hn::Repartition<int16_t, Floats> kShorts;
constexpr hn::Repartition<uint16_t, Floats> kPairs;
constexpr hn::Repartition<int8_t, Floats> kSignedBytes;
constexpr hn::Repartition<uint8_t, Floats> kBytes;
using Ints = hn::Vec<decltype(kInts)>;

constexpr bool kHasVnni = HWY_TARGET == HWY_AVX3_DL;

// A strip of the result has up to kMostRows rows of kWidth vectors, and stays in registers.
constexpr int64_t kMostRows = kLanes == kPanel ? kStripRows : 4;
constexpr int64_t kWidth = 2;

// Without VNNI, x86 adds the products of two pairs of bytes in 16 bits, where they could saturate.
// So values of 8 bits are multiplied as 16-bit integers there. Those of 4 bits are safe for a whole
// tile: 16 * 15 * 127 < 2^15.
template <int kBits>
constexpr bool kInShorts = kBits == 8 && !kHasVnni;

// Holds kTileColumns rounded elements of a row of x. Each word meets one vector of the matrix. The
// tiles of a strip's rows are neighbours.
template <int kBits>
struct RoundedTile {
  static constexpr int64_t kWords = kInShorts<kBits> ? 16 : 8;

  std::array<int32_t, kWords> words;
  // These two are set in the first tile of each run.
  float scale;
  int32_t offset;  // It is minus the run's sum, times the zero point if the matrix has just one.
};

using TileOfInts = std::array<Ints, kTileColumns / kLanes>;

// Returns the nearest integer to a small number, plus `offset`. From 2^23 on, the last bit of an
// f32 stands for 1.
HWY_INLINE Ints Nearest(Vec steps, int32_t offset = 0) {
  constexpr float kLifter = 0x1.8p23F;
  return hn::Add(hn::BitCast(kInts, hn::Add(steps, Splat(kLifter))),
                 hn::Set(kInts, offset - std::bit_cast<int32_t>(kLifter)));
}

// Stores elements that fit a signed byte, and returns partial sums of them.
template <int kBits>
HWY_INLINE Ints StoreTile(const TileOfInts& elements, RoundedTile<kBits>& tile) {
  Ints sums = hn::Zero(kInts);
  Unrolled<kTileColumns / kLanes / 2>([&](int64_t v) PLAIT_SIMD {
    sums = hn::Add(sums, hn::Add(elements[2 * v], elements[2 * v + 1]));
    const auto shorts = hn::OrderedDemote2To(kShorts, elements[2 * v], elements[2 * v + 1]);
    if constexpr (kInShorts<kBits>) {
      // The even bytes of a word of the matrix are multiplied first, and then the odd ones.
      hn::StoreU(hn::BitCast(kInts, hn::Per4LaneBlockShuffle<3, 1, 2, 0>(shorts)), kInts,
                 &tile.words[v * kLanes]);
    } else {
      constexpr hn::Half<decltype(kInts)> kHalf;
      const auto bytes = hn::DemoteTo(hn::Rebind<int8_t, decltype(kShorts)>(), shorts);
      hn::StoreU(hn::BitCast(kHalf, bytes), kHalf, &tile.words[v * kLanes / 2]);
    }
  });
  return sums;
}

// The bits of magnitudes are ordered as the magnitudes are, with NaN above infinity. Either of
// those makes the scale NaN, and with it the whole row of the result.
template <int kBits>
HWY_FLATTEN void RoundByBlock(const float* x, int64_t tiles, int32_t zero_point,
                              RoundedTile<kBits>* to) {
  for (int64_t t = 0; t < tiles; ++t, x += kTileColumns, to += kMostRows) {
    const auto read = [&](int64_t v) PLAIT_SIMD { return Read(x + v * kLanes, AllLanes{}); };
    Ints most = hn::BitCast(kInts, Splat(kLeastMagnitude));
    Unrolled<kTileColumns / kLanes>(
        [&](int64_t v) PLAIT_SIMD { most = hn::Max(most, hn::BitCast(kInts, hn::Abs(read(v)))); });
    const auto largest = std::bit_cast<float>(hn::ReduceMax(kInts, most));
    const Vec factor = Splat(127 / largest);
    TileOfInts elements;
    Unrolled<kTileColumns / kLanes>(
        [&](int64_t v) PLAIT_SIMD { elements[v] = Nearest(hn::Mul(read(v), factor)); });
    const Ints sums = StoreTile(elements, *to);
    to->scale = largest * (1.0F / 127) + largest * 0;
    to->offset = largest < kInfinity ? -hn::ReduceSum(kInts, sums) * zero_point : 0;
  }
}

// The row is one run. Its bytes are stored less 128, so that they are signed.
HWY_FLATTEN void RoundAsGiven(const QuantizedProduct& p, const float* x, int32_t zero_point,
                              RoundedTile<8>* to) {
  const int32_t shift = p.x_zero_point - 128;
  const Vec scale = Splat(p.x_scale);
  const Vec lowest = Splat(static_cast<float>(-p.x_zero_point));
  const Vec highest = Splat(static_cast<float>(255 - p.x_zero_point));
  Ints sums = hn::Zero(kInts);
  Mask has_nan = hn::MaskFalse(kFloats);
  for (int64_t t = 0, tiles = p.w.tiles(); t < tiles; ++t, x += kTileColumns) {
    TileOfInts elements;
    Unrolled<kTileColumns / kLanes>([&](int64_t v) PLAIT_SIMD {
      const Vec steps = hn::Div(Read(x + v * kLanes, AllLanes{}), scale);
      has_nan = hn::Or(has_nan, hn::IsNaN(steps));
      elements[v] = Nearest(hn::Clamp(steps, lowest, highest), shift);
    });
    sums = hn::Add(sums, StoreTile(elements, to[t * kMostRows]));
  }
  const bool valid = hn::AllFalse(kFloats, has_nan);
  const auto count = static_cast<int32_t>(p.w.columns);
  to->scale = valid ? 1 : std::numeric_limits<float>::quiet_NaN();
  to->offset = valid ? (shift * count - hn::ReduceSum(kInts, sums)) * zero_point : 0;
}

// Returns the part of a vector of words that meets word `index` of a rounded tile.
template <int kBits>
HWY_INLINE auto Unpack(const uint8_t* tile, int64_t index) {
  constexpr int64_t kParts = RoundedTile<kBits>::kWords / kBits;
  const auto words = hn::BitCast(kPairs, hn::LoadU(kBytes, tile + index / kParts * kLineBytes));
  if constexpr (kBits == 4) {
    return hn::And(index % 2 == 0 ? words : hn::ShiftRight<4>(words), hn::Set(kPairs, 0x0F0F));
  } else if constexpr (kInShorts<kBits>) {
    return index % 2 == 0 ? hn::And(words, hn::Set(kPairs, 0xFF)) : hn::ShiftRight<8>(words);
  } else {
    return words;
  }
}

// Multiplies the 16-bit halves of the lanes, and adds each lane's two products.
HWY_INLINE Ints MulShorts(Ints a, Ints b) {
  return hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kShorts, a), hn::BitCast(kShorts, b));
}

template <int kBits>
HWY_INLINE Ints AddProducts(hn::Vec<decltype(kPairs)> w, Ints x, Ints sum) {
  if constexpr (kHasVnni) {
    sum = hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(kBytes, w), hn::BitCast(kSignedBytes, x),
                                     sum);
  } else if constexpr (kInShorts<kBits>) {
    sum = hn::Add(sum, MulShorts(hn::BitCast(kInts, w), x));
  } else {
    const auto pairs =
        hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kBytes, w), hn::BitCast(kSignedBytes, x));
    sum = hn::BitCast(kInts, hn::Add(hn::BitCast(kShorts, sum), pairs));
  }
#if HWY_ARCH_X86
  // The compiler would otherwise regroup the additions, and spill all their terms.
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

// Adds the products of one tile of each row of x and each vector of the matrix.
template <int kBits, int64_t kHeight>
HWY_INLINE void AddTile(const RoundedTile<kBits>* x, const uint8_t* w, int64_t w_step,
                        std::array<Ints, kHeight * kWidth>& sums) {
  Unrolled<RoundedTile<kBits>::kWords>([&](int64_t i) PLAIT_SIMD {
    const std::array parts = {Unpack<kBits>(w, i), Unpack<kBits>(w + w_step, i)};
    Unrolled<kHeight>([&](int64_t r) PLAIT_SIMD {
      const Ints word = hn::Set(kInts, x[r].words[i]);
      Unrolled<kWidth>([&](int64_t v) PLAIT_SIMD {
        sums[r * kWidth + v] = AddProducts<kBits>(parts[v], word, sums[r * kWidth + v]);
      });
    });
  });
}

HWY_INLINE Vec ReadScales(const QuantizedMatrix& w, int64_t index) {
  const auto read = [&]<class T>(T) PLAIT_SIMD {
    return Read(reinterpret_cast<const T*>(w.scales) + index, AllLanes{});
  };
  if (w.scale_type == DType::kBF16) return read(hwy::bfloat16_t{});
  return w.scale_type == DType::kF32 ? read(float{}) : read(hwy::float16_t{});
}

HWY_INLINE Ints ReadZeroPoints(const QuantizedMatrix& w, int64_t index) {
  return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, Floats>(), w.zero_points + index));
}

// Describes a strip of columns of the result. If only one vector of them is left, the steps are 0.
struct Columns {
  // The strip's two vectors start at these columns.
  HWY_INLINE void MoveTo(int64_t column, int64_t second) {
    values = w.values + w.WordOf(column);
    value_step = w.WordOf(second) - w.WordOf(column);
    first_scale = w.ScaleOf(column);
    scale_step = w.ScaleOf(second) - first_scale;
    first = column;
    column_step = second - column;
    ahead = (column + kWidth * kLanes) * w.band_bytes() / kTileRows;
  }

  const QuantizedMatrix& w;
  const uint8_t* values;
  int64_t value_step;
  int64_t first_scale;
  int64_t scale_step;
  int64_t first;
  int64_t column_step;
  int64_t tiles_in_block;
  // These are the factors that apply to a whole sum, and the terms due to x's zero point.
  std::array<Vec, kWidth> factors;
  std::array<Ints, kWidth> offsets;
  // With each tile, a strip prefetches this many bytes of the next columns, from `ahead` on. It is
  // 0 if the columns have only one strip.
  int64_t prefetched_bytes;
  int64_t ahead;
};

// A lone strip waits for memory, which is fastest if each band is prefetched this far ahead.
constexpr int64_t kLeadBytes = kLanes == kTileRows ? 2048 : 4096;

HWY_INLINE void PrefetchBytes(const void* first, int64_t begin, int64_t count) {
  for (int64_t at = begin; at < begin + count; at += kAlignment) PrefetchAt(first, at);
}

// `left` counts the tiles from `values` to the end of the band.
template <int kBits>
HWY_INLINE void PrefetchValues(const Columns& c, const uint8_t* values, int64_t left,
                               int64_t& ahead) {
  if (c.prefetched_bytes > 0) {
    PrefetchBytes(c.w.values, ahead, c.prefetched_bytes);
    ahead += c.prefetched_bytes;
    return;
  }
  constexpr bool kTwoBands = kLanes == kTileRows;
  const bool wraps = kTwoBands && left * kBits * kLineBytes <= kLeadBytes;
  const int64_t lead = kLeadBytes + (wraps ? c.value_step : 0);
  Unrolled<kBits>([&](int64_t line) PLAIT_SIMD {
    PrefetchAt<kNearestCache>(values, lead + line * kLineBytes);
    if (kTwoBands) PrefetchAt<kNearestCache>(values, lead + line * kLineBytes + c.value_step);
  });
}

// Prefetches the scales and the zero points of a strip of columns.
HWY_INLINE void PrefetchBlocks(const QuantizedMatrix& w, int64_t column) {
  const int64_t size = w.scale_type == DType::kF32 ? 4 : 2;
  const int64_t count = kWidth * kLanes * w.blocks;
  PrefetchBytes(w.scales, column * w.blocks * size, count * size);
  if (!w.one_zero_point) PrefetchBytes(w.zero_points, column * w.blocks, count);
}

// Calls `visit(index, row, vector)` for each sum of a strip.
template <int64_t kHeight, class Visit>
HWY_INLINE void ForEachSum(const Visit& visit) {
  Unrolled<kHeight * kWidth>([&](int64_t i) PLAIT_SIMD { visit(i, i / kWidth, i % kWidth); });
}

// Adds what the zero points of the block at `scale` contribute to a run.
template <bool kOneRun, int64_t kHeight, class Tile>
HWY_INLINE void AddOffsets(const Columns& c, int64_t scale, const Tile* run,
                           std::array<Ints, kHeight * kWidth>& sums) {
  if (c.w.one_zero_point) {
    return ForEachSum<kHeight>([&](int64_t i, int64_t r, int64_t) PLAIT_SIMD {
      sums[i] = hn::Add(sums[i], hn::Set(kInts, run[r].offset));
    });
  }
  const std::array zeros = {ReadZeroPoints(c.w, scale), ReadZeroPoints(c.w, scale + c.scale_step)};
  ForEachSum<kHeight>([&](int64_t i, int64_t r, int64_t v) PLAIT_SIMD {
    // The sum of one tile fits 16 bits, whose products are quicker.
    const Ints offset = hn::Set(kInts, run[r].offset);
    sums[i] = hn::Add(sums[i], kOneRun ? hn::Mul(zeros[v], offset) : MulShorts(zeros[v], offset));
  });
}

template <int64_t kHeight>
HWY_INLINE void WriteStrip(const QuantizedProduct& p, const Columns& c, int64_t row,
                           std::array<Vec, kHeight * kWidth>& totals) {
  const auto for_each_total = [&](auto* matrix, int64_t row_step, const auto& visit) PLAIT_SIMD {
    auto* corner = matrix + row * row_step + c.first;
    ForEachSum<kHeight>([&, step = c.column_step](int64_t i, int64_t r, int64_t v)
                            PLAIT_SIMD { visit(totals[i], corner + r * row_step + v * step); });
  };
  ForEachSum<kHeight>([&](int64_t i, int64_t, int64_t v)
                          PLAIT_SIMD { totals[i] = hn::Mul(totals[i], c.factors[v]); });
  for (const auto [first, step] : p.addends) {
    if (first == nullptr) break;
    for_each_total(first, step, [](Vec& total, const float* at) PLAIT_SIMD {
      total = hn::Add(total, Read(at, AllLanes{}));
    });
  }
  for_each_total(p.y, p.y_step,
                 [](Vec& total, float* at) PLAIT_SIMD { Write(total, at, AllLanes{}); });
}

// If `kOneRun` is set, all of a row shares its scales. Otherwise each tile has its own.
template <int kBits, bool kOneRun, int64_t kHeight>
HWY_FLATTEN void MultiplyStrip(const QuantizedProduct& p, Columns& columns,
                               const RoundedTile<kBits>* x, int64_t row) {
  constexpr bool kSumsInShorts = kBits == 4 && !kHasVnni;
  const Columns& c = columns;
  std::array<Vec, kHeight * kWidth> totals;
  Unrolled<kHeight * kWidth>([&](int64_t i) PLAIT_SIMD { totals[i] = hn::Zero(kFloats); });
  const uint8_t* values = c.values;
  int64_t scale = c.first_scale;
  int64_t ahead = c.ahead;
  for (int64_t left = c.w.tiles(), in_block = c.tiles_in_block; left > 0;) {
    const RoundedTile<kBits>* run = x;
    std::array<Ints, kHeight * kWidth> sums;
    ForEachSum<kHeight>([&](int64_t i, int64_t, int64_t v)
                            PLAIT_SIMD { sums[i] = kOneRun ? c.offsets[v] : hn::Zero(kInts); });
    if (!kSumsInShorts) AddOffsets<kOneRun, kHeight>(c, scale, run, sums);
    do {
      PrefetchValues<kBits>(c, values, left, ahead);
      AddTile<kBits, kHeight>(x, values, c.value_step, sums);
      x += kMostRows;
      values += kBits * kLineBytes;
    } while (--left > 0 && kOneRun);
    if (kSumsInShorts) {
      ForEachSum<kHeight>([&](int64_t i, int64_t, int64_t) PLAIT_SIMD {
        sums[i] = MulShorts(sums[i], hn::Set(kInts, 0x00010001));
      });
      AddOffsets<kOneRun, kHeight>(c, scale, run, sums);
    }

    const auto add = [&](const auto& factor) PLAIT_SIMD {
      ForEachSum<kHeight>([&](int64_t i, int64_t r, int64_t v) PLAIT_SIMD {
        totals[i] = hn::MulAdd(hn::ConvertTo(kFloats, sums[i]), factor(r, v), totals[i]);
      });
    };
    if (kOneRun || (kBits == 8 && c.w.blocks == 1)) {
      add([&](int64_t r, int64_t) PLAIT_SIMD { return Splat(run[r].scale); });
      continue;
    }
    const std::array scales = {ReadScales(c.w, scale), ReadScales(c.w, scale + c.scale_step)};
    add([&](int64_t r, int64_t v) PLAIT_SIMD { return hn::Mul(scales[v], Splat(run[r].scale)); });
    if (--in_block == 0) {
      in_block = c.tiles_in_block;
      scale += kTileRows;
    }
  }
  columns.ahead = ahead;
  WriteStrip<kHeight>(p, c, row, totals);
}

// Sets the offsets to -(x's zero point - 128) times the sum of each column's values.
HWY_FLATTEN void OffsetForZeroPoint(int32_t zero_point, Columns& c) {
  RoundedTile<8> ones{};
  ones.words.fill(kInShorts<8> ? 0x00010001 : 0x01010101);
  std::array totals = {hn::Zero(kInts), hn::Zero(kInts)};
  for (int64_t t = 0; t < c.w.tiles(); ++t) {
    std::array sums = {hn::Zero(kInts), hn::Zero(kInts)};
    AddTile<8, 1>(&ones, c.values + t * 8 * kLineBytes, c.value_step, sums);
    for (int64_t v = 0; v < kWidth; ++v) totals[v] = hn::Add(totals[v], sums[v]);
  }
  for (int64_t v = 0; v < kWidth; ++v) {
    c.offsets[v] = hn::Mul(totals[v], hn::Set(kInts, 128 - zero_point));
  }
}

// Cuts the rows of x into strips of nearly equal heights, and holds their rounded tiles.
template <int kBits>
struct RoundedRows {
  explicit RoundedRows(const QuantizedProduct& p)
      : strips(CeilDiv(p.x.rows, kMostRows)),
        least_height(p.x.rows / strips),
        taller(p.x.rows % strips),
        strip_step(kMostRows * p.w.tiles()),
        first(reinterpret_cast<RoundedTile<kBits>*>(p.scratch)) {}

  // Calls `visit(tiles, row, height)` for each strip.
  template <class Visit>
  HWY_INLINE void ForEachStrip(const Visit& visit) const {
    for (int64_t strip = 0, row = 0; strip < strips; ++strip) {
      const int64_t height = least_height + (strip < taller ? 1 : 0);
      visit(first + strip * strip_step, std::exchange(row, row + height), height);
    }
  }

  int64_t strips, least_height, taller, strip_step;
  RoundedTile<kBits>* first;
};

template <int kBits, bool kOneRun>
void MultiplyWith(const QuantizedProduct& p) {
  static constexpr auto kStrips = []<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) {
    return std::array{&MultiplyStrip<kBits, kOneRun, kIndex + 1>...};
  }(std::make_integer_sequence<int64_t, kMostRows>());
  const QuantizedMatrix& w = p.w;
  PrefetchBlocks(w, p.begin);
  PrefetchBytes(w.values, w.WordOf(p.begin), kLeadBytes);
  PrefetchBytes(w.values, w.WordOf(p.begin + kTileRows), kLeadBytes);

  const int32_t zero_point = w.one_zero_point ? w.zero_points[0] : 1;
  const RoundedRows<kBits> rows(p);
  rows.ForEachStrip([&](RoundedTile<kBits>* tiles, int64_t row, int64_t height) {
    for (int64_t r = 0; r < height; ++r) {
      const float* x = p.x.first + (row + r) * p.x.row_step;
      if constexpr (kOneRun) {
        RoundAsGiven(p, x, zero_point, tiles + r);
      } else {
        RoundByBlock(x, w.tiles(), zero_point, tiles + r);
      }
    }
  });

  constexpr int64_t kColumns = kWidth * kLanes;
  const bool by_row = kBits == 8 && w.blocks == 1;
  const int64_t lines = rows.strips == 1 ? 0 : CeilDiv(kColumns * kBits, kTileRows * rows.strips);
  Columns c{.w = w, .tiles_in_block = w.tiles() / w.blocks, .prefetched_bytes = lines * kAlignment};
  for (int64_t column = p.begin; column < p.end; column += kColumns) {
    c.MoveTo(column, column + kLanes < p.end ? column + kLanes : column);
    PrefetchBlocks(w, column + kColumns);
    for (int64_t v = 0; v < kWidth; ++v) {
      c.factors[v] = by_row ? ReadScales(w, c.first_scale + v * c.scale_step) : Splat(1);
      if (kOneRun) c.factors[v] = hn::Mul(c.factors[v], Splat(p.x_scale));
    }
    if (kOneRun) OffsetForZeroPoint(p.x_zero_point, c);
    rows.ForEachStrip([&](const RoundedTile<kBits>* tiles, int64_t row, int64_t height) {
      kStrips[height - 1](p, c, tiles, row);
    });
  }
}

void MultiplyAny(const QuantizedProduct& p) {
  if (p.rounding == Rounding::kGiven) return MultiplyWith<8, true>(p);
  return p.w.bits == 8 ? MultiplyWith<8, false>(p) : MultiplyWith<4, false>(p);
}

// Half a tile is the smallest block.
template <int kBits>
HWY_FLATTEN void WidenWith(const QuantizedMatrix w, int64_t row, int64_t k, int64_t depth,
                           float* panel) {
  constexpr int64_t kRun = kTileColumns / 2;
  constexpr int64_t kInLine = kTileColumns / kBits;
  const int64_t block = w.columns / w.blocks;
  if (k == 0) PrefetchBlocks(w, row + kStripColumns);
  for (int64_t lane = 0; lane < kTileRows; lane += kLanes) {
    const uint8_t* line = w.values + w.WordOf(row + lane) + k / kInLine * kLineBytes;
    int64_t scale = w.ScaleOf(row + lane) + k / block * kTileRows;
    float* to = panel + lane;
    for (int64_t at = 0, in_block = k % block; at < depth; at += kRun) {
      PrefetchBytes(line, kStripColumns / kTileRows * w.band_bytes(), kRun / kInLine * kLineBytes);
      const Vec factor = ReadScales(w, scale);
      const Ints zero =
          w.one_zero_point ? hn::Set(kInts, *w.zero_points) : ReadZeroPoints(w, scale);
      Unrolled<kRun>([&](int64_t i) PLAIT_SIMD {
        const Ints words = hn::BitCast(kInts, hn::LoadU(kBytes, line + i / kInLine * kLineBytes));
        const auto shift = ShiftInWord(i % kInLine);
        const Ints value =
            hn::And(hn::ShiftRightSame(words, shift), hn::Set(kInts, (1 << kBits) - 1));
        Write(hn::Mul(hn::ConvertTo(kFloats, hn::Sub(value, zero)), factor), to + i * kTileRows,
              AllLanes{});
      });
      line += kRun / kInLine * kLineBytes;
      to += kRun * kTileRows;
      in_block += kRun;
      if (in_block < block) continue;
      in_block = 0;
      scale += kTileRows;
    }
  }
}

void WidenAny(const QuantizedMatrix& w, int64_t row, int64_t k, int64_t depth, float* panel) {
  (w.bits == 8 ? WidenWith<8> : WidenWith<4>)(w, row, k, depth, panel);
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal::cpu {

HWY_EXPORT(MultiplyAny);
HWY_EXPORT(WidenAny);

void MultiplyRounded(const QuantizedProduct& product) {
  HWY_DYNAMIC_DISPATCH(MultiplyAny)(product);
}

void WidenBand(const QuantizedMatrix& w, int64_t row, int64_t k, int64_t depth, float* panel) {
  HWY_DYNAMIC_DISPATCH(WidenAny)(w, row, k, depth, panel);
}

}  // namespace plait::internal::cpu
#endif
