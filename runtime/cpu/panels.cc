#include "plait/runtime/cpu/panels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "plait/runtime/base/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/runtime/cpu/panels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// The sums of this many rows and vectors, and one row of b, fill the registers.
constexpr int64_t kRows = 6;
constexpr int64_t kVectors = kLanes == kPanel ? 4 : 2;
constexpr int64_t kColumns = kVectors * kLanes;
constexpr int64_t kFloatBytes = sizeof(float);

struct Strip {
  const float* a;
  int64_t a_row_step;
  int64_t a_column_step;
  const float* b;
  int64_t b_step;
  int64_t panel_step;
  float* c;
  int64_t c_step;
  int64_t depth;
  int64_t columns;
  bool resume;
  // The next part of b is prefetched meanwhile, since weights are seldom in the cache.
  int64_t ahead;        // It starts this many bytes from b.
  int64_t ahead_bytes;  // This much is prefetched for each step of the depth.
};

// Calls `body` with each constant below kCount.
template <int64_t kCount, class Body>
HWY_INLINE void Unrolled(const Body& body) {
  [&]<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>)
      PLAIT_SIMD { (body(kIndex), ...); }(std::make_integer_sequence<int64_t, kCount>());
}

template <int64_t kHeight, int64_t kWidth>
HWY_FLATTEN void MultiplyStrip(const Strip& given) {
  const Strip s = given;  // Without a copy, the compiler assumes that each store may change it.
  std::array<Vec, kHeight * kWidth> sums;
  Unrolled<kHeight * kWidth>([&](int64_t i) PLAIT_SIMD { sums[i] = hn::Zero(kFloats); });
  Unrolled<kHeight>([&](int64_t row) PLAIT_SIMD { __builtin_prefetch(s.c + row * s.c_step); });

  const int64_t step = kWidth * kLanes > kPanel ? s.panel_step : kLanes;
  const float* a = s.a;
  const float* b = s.b;
  const auto add = [&]() PLAIT_SIMD {
    std::array<Vec, kWidth> row_of_b;
    Unrolled<kWidth>([&](int64_t v) PLAIT_SIMD { row_of_b[v] = hn::LoadU(kFloats, b + v * step); });
    Unrolled<kHeight>([&](int64_t row) PLAIT_SIMD {
      const Vec factor = Splat(a[row * s.a_row_step]);
      Unrolled<kWidth>([&](int64_t v) PLAIT_SIMD {
        sums[row * kWidth + v] = hn::MulAdd(factor, row_of_b[v], sums[row * kWidth + v]);
      });
    });
    a += s.a_column_step;
    b += s.b_step;
  };
  if (s.depth % 2 == 1) add();
  for (int64_t fetched = 0; b != s.b + s.depth * s.b_step; fetched += 2 * s.ahead_bytes) {
    Unrolled<CeilDiv(kWidth * kLanes, kPanel)>([&](int64_t panel) PLAIT_SIMD {
      PrefetchAt(s.b, s.ahead + panel * step * kFloatBytes + fetched);
    });
    add();
    add();
  }

  const auto store = [&](int64_t v, auto lanes) PLAIT_SIMD {
    Unrolled<kHeight>([&](int64_t row) PLAIT_SIMD {
      float* c = s.c + row * s.c_step + v * kLanes;
      const Vec sum = sums[row * kWidth + v];
      Write(s.resume ? hn::Add(Read(c, lanes), sum) : sum, c, lanes);
    });
  };
  Unrolled<kWidth - 1>([&](int64_t v) PLAIT_SIMD { store(v, AllLanes{}); });
  if (s.columns == kWidth * kLanes) return store(kWidth - 1, AllLanes{});
  store(kWidth - 1, FirstLanes{static_cast<size_t>(s.columns % kLanes)});
}

constexpr auto kStrips = []<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) {
  return std::array{&MultiplyStrip<kIndex / kVectors + 1, kIndex % kVectors + 1>...};
}(std::make_integer_sequence<int64_t, kRows * kVectors>());

void Multiply(const PanelProduct& p) {
  constexpr int64_t kDeepest = 384;  // A panel of this depth stays in the L1 cache.
  const StridedMatrix& a = p.a;
  const int64_t depth = CeilDiv(a.columns, CeilDiv(a.columns, kDeepest));
  const int64_t strips = CeilDiv(a.rows, kRows);
  Strip s{.a_row_step = a.row_step,
          .a_column_step = a.column_step,
          .b_step = p.b_step == 0 ? kPanel : p.b_step,
          .panel_step = p.b_step == 0 ? a.columns * kPanel : kPanel,
          .c_step = p.c_step,
          .ahead_bytes = CeilDiv(kPanel * kFloatBytes, strips)};
  const auto b_at = [&](int64_t k, int64_t column) {
    return column / kPanel * s.panel_step + k * s.b_step + column % kPanel;
  };
  for (int64_t k = 0; k < a.columns; k += depth) {
    s.depth = std::min(depth, a.columns - k);
    s.resume = k > 0 || p.accumulate;
    for (int64_t column = 0; column < p.columns; column += kColumns) {
      s.b = p.b + b_at(k, column);
      s.columns = std::min(kColumns, p.columns - column);
      // The last panel is most likely followed by the first of the next tile.
      int64_t next = b_at(k, column + kColumns);
      if (column + kColumns >= p.columns) {
        next = k + depth < a.columns ? b_at(k + depth, 0) : b_at(0, column + kColumns);
      }
      s.ahead = (next - b_at(k, column)) * kFloatBytes;
      for (int64_t row = 0; row < a.rows; s.ahead += s.depth * s.ahead_bytes) {
        // Two medium strips are faster than a full one and a very short one.
        const int64_t left = a.rows - row;
        const int64_t height =
            left > kRows && left < 2 * kRows ? (left + 1) / 2 : std::min(left, kRows);
        s.a = a.first + row * a.row_step + k * a.column_step;
        s.c = p.c + row * p.c_step + column;
        kStrips[(height - 1) * kVectors + (s.columns - 1) / kLanes](s);
        row += height;
      }
    }
  }
}

// Each round of perfect shuffles moves one bit of the row's index into the lane's.
HWY_FLATTEN void TransposeSquares(const StridedMatrix& given, float* to, int64_t to_step) {
  const StridedMatrix m = given;
  for (int64_t i = 0; i < m.rows; i += kLanes) {
    for (int64_t j = 0; j < m.columns; j += kLanes) {
      std::array<Vec, kLanes> rows;
      Unrolled<kLanes>([&](int64_t r) PLAIT_SIMD {
        rows[r] = hn::LoadU(kFloats, m.first + (i + r) * m.row_step + j);
      });
      Unrolled<std::countr_zero(uint64_t{kLanes})>([&](int64_t /*round*/) PLAIT_SIMD {
        std::array<Vec, kLanes> next;
        Unrolled<kLanes / 2>([&](int64_t r) PLAIT_SIMD {
          next[2 * r] = hn::InterleaveWholeLower(kFloats, rows[r], rows[r + kLanes / 2]);
          next[2 * r + 1] = hn::InterleaveWholeUpper(kFloats, rows[r], rows[r + kLanes / 2]);
        });
        Unrolled<kLanes>([&](int64_t r) PLAIT_SIMD { rows[r] = next[r]; });
      });
      Unrolled<kLanes>(
          [&](int64_t r) PLAIT_SIMD { hn::StoreU(rows[r], kFloats, to + (j + r) * to_step + i); });
    }
  }
}

// Transposes a 4 by 4 block of a column-major matrix.
HWY_INLINE void TransposeSquare(const float* from, int64_t step, float* to) {
  constexpr hn::FixedTag<float, 4> kFour;
  hn::StoreInterleaved4(hn::LoadU(kFour, from), hn::LoadU(kFour, from + step),
                        hn::LoadU(kFour, from + 2 * step), hn::LoadU(kFour, from + 3 * step), kFour,
                        to);
}

void Pack(const StridedMatrix& b, float* packed) {
  for (int64_t column = 0; column < b.columns; column += kPanel, packed += b.rows * kPanel) {
    const float* from = b.first + column * b.column_step;
    const int64_t width = std::min(kPanel, b.columns - column);
    int64_t k = 0;
    for (; width == kPanel && b.column_step == 1 && k < b.rows; ++k) {
      Unrolled<kPanel / kLanes>([&](int64_t v) PLAIT_SIMD {
        hn::StoreU(hn::LoadU(kFloats, from + k * b.row_step + v * kLanes), kFloats,
                   packed + k * kPanel + v * kLanes);
      });
    }
    for (; width == kPanel && b.row_step == 1 && k + 4 <= b.rows; k += 4) {
      Unrolled<kPanel / 4>([&](int64_t j) PLAIT_SIMD {
        std::array<float, 16> square;
        TransposeSquare(from + k + 4 * j * b.column_step, b.column_step, square.data());
        Unrolled<4>([&](int64_t i) PLAIT_SIMD {
          std::copy_n(&square[4 * i], 4, packed + (k + i) * kPanel + 4 * j);
        });
      });
    }
    for (; k < b.rows; ++k) {
      for (int64_t j = 0; j < kPanel; ++j) {
        packed[k * kPanel + j] = j < width ? from[k * b.row_step + j * b.column_step] : 0;
      }
    }
  }
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal::cpu {

HWY_EXPORT(Multiply);
HWY_EXPORT(Pack);
HWY_EXPORT(TransposeSquares);

void PackPanels(const StridedMatrix& matrix, float* packed) {
  HWY_DYNAMIC_DISPATCH(Pack)(matrix, packed);
}
void Transpose(const StridedMatrix& matrix, float* to, int64_t to_step) {
  HWY_DYNAMIC_DISPATCH(TransposeSquares)(matrix, to, to_step);
}
void MultiplyPanels(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }

}  // namespace plait::internal::cpu
#endif
