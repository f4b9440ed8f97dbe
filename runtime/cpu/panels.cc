#include "plait/runtime/cpu/panels.h"

#include <algorithm>
#include <array>
#include <utility>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/kernel/sum_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/runtime/cpu/panels.cc"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>

#include "plait/runtime/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// The sums of kStripRows rows of this many vectors, and one row of b, fill the registers.
constexpr int64_t kVectors = kLanes == kPanel ? 4 : 2;
constexpr int64_t kColumns = kVectors * kLanes;

// Prefetches some memory a little at a time, while a product adds `terms` terms to its strips.
class Prefetcher {
 public:
  Prefetcher(const Runs& memory, int64_t terms) : rest_(memory) {
    constexpr int64_t kLinesAtOnce = 16;  // More would stall the product.
    if (memory.count == 0 || terms == 0) return;
    // Unless every run starts a line, some of them reach into one more.
    const bool aligned = (memory.first | memory.step) % kAlignment == 0;
    rest_.bytes = RoundUp(memory.bytes, kAlignment) + (aligned ? 0 : kAlignment);
    const int64_t lines = rest_.count * rest_.bytes / kAlignment;
    period_ = std::min(RoundUp(CeilDiv(terms * kLinesAtOnce, lines), 8), kProductLeaf);
    bytes_ = CeilDiv(lines * period_, terms) * kAlignment;
  }

  // Returns the number of terms between two calls of `Advance`. It is even.
  int64_t period() const { return period_; }

  HWY_INLINE void Advance() {
    for (int64_t bytes = bytes_; bytes > 0 && rest_.count > 0;) {
      const int64_t length = std::min(bytes, rest_.bytes - at_);
      const auto first = static_cast<int64_t>(rest_.first) + at_;
      for (int64_t i = 0; i < length; i += kAlignment) PrefetchAt(nullptr, first + i);
      bytes -= length;
      at_ += length;
      if (at_ < rest_.bytes) return;
      at_ = 0;
      rest_.first += rest_.step;
      --rest_.count;
    }
  }

 private:
  Runs rest_;
  int64_t at_ = 0;
  int64_t bytes_ = 0;
  int64_t period_ = kProductLeaf;
};

// Describes one leaf of the sums of a few rows and columns.
struct Strip {
  int64_t a_row_step;
  int64_t a_column_step;
  const void* b;
  int64_t b_step;
  int64_t panel_step;
  int64_t depth;
  int64_t columns;
  float* c;
  int64_t c_step;
  // These are added to the sums in turn. The first may be c itself.
  std::array<PanelProduct::Addend, 1 + PanelProduct::kMaxAddends> addends;
  int addend_count;
  Prefetcher prefetcher;
  PanelProduct::Addend start;
};

// Copies the starts of a strip's chains to rows of kColumns.
HWY_NOINLINE void ReadStart(const Strip& s, int64_t row, int64_t height, float* padded) {
  for (int64_t r = 0; r < height; ++r) {
    const float* start = s.start.first + (row + r) * s.start.step;
    ForEachVector(0, s.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
      Write(Read(start + j, lanes), padded + r * kColumns + j, AllLanes{});
    });
  }
}

// `a` is the strip's first factor, and `row` its first row in c and the addends.
template <class T, int64_t kHeight, int64_t kWidth>
HWY_FLATTEN void MultiplyStrip(Strip& s, const float* a, int64_t row) {
  std::array<Vec, kHeight * kWidth> sums;
  Unrolled<kHeight * kWidth>([&](int64_t i) PLAIT_SIMD { sums[i] = hn::Zero(kFloats); });
  if (s.start.first != nullptr) [[unlikely]] {
    alignas(kAlignment) std::array<float, kStripRows * kColumns> padded;
    ReadStart(s, row, kHeight, padded.data());
    Unrolled<kHeight * kWidth>([&](int64_t i) PLAIT_SIMD {
      sums[i] = Read(padded.data() + i / kWidth * kColumns + i % kWidth * kLanes, AllLanes{});
    });
  }

  const int64_t step = kWidth * kLanes > kPanel ? s.panel_step : kLanes;
  const int64_t a_row_step = s.a_row_step;
  const int64_t a_column_step = s.a_column_step;
  const int64_t b_step = s.b_step;
  const T* b = static_cast<const T*>(s.b);
  const auto add = [&]() PLAIT_SIMD {
    std::array<Vec, kWidth> row_of_b;
    Unrolled<kWidth>([&](int64_t v) PLAIT_SIMD { row_of_b[v] = Read(b + v * step, AllLanes{}); });
    Unrolled<kHeight>([&](int64_t r) PLAIT_SIMD {
      const Vec factor = Splat(a[r * a_row_step]);
      Unrolled<kWidth>([&](int64_t v) PLAIT_SIMD {
        sums[r * kWidth + v] = hn::MulAdd(factor, row_of_b[v], sums[r * kWidth + v]);
      });
    });
    a += a_column_step;
    b += b_step;
  };
  if (s.depth % 2 == 1) add();
  for (int64_t left = s.depth & -2; left > 0;) {
    const int64_t run = std::min(left, s.prefetcher.period());
    s.prefetcher.Advance();
    left -= run;
    const T* end = b + run * b_step;
    while (b != end) {
      add();
      add();
      // The processor's own prefetcher does not keep up with two loads from each line.
      if constexpr (sizeof(T) == 2) {
        constexpr int64_t kRowsAhead = 32;
        Unrolled<CeilDiv(kWidth * kLanes, kPanel)>([&](int64_t v) PLAIT_SIMD {
          PrefetchAt<kNearestCache>(b + v * step, b_step * kRowsAhead * 2);
        });
      }
    }
  }

  const auto finish = [&](auto last_lanes) PLAIT_SIMD {
    const auto for_each_sum = [&](auto* first, int64_t row_step, const auto& visit) PLAIT_SIMD {
      Unrolled<kHeight>([&](int64_t r) PLAIT_SIMD {
        auto* at = first + (row + r) * row_step;
        Unrolled<kWidth - 1>([&](int64_t v) PLAIT_SIMD {
          visit(sums[r * kWidth + v], at + v * kLanes, AllLanes{});
        });
        visit(sums[r * kWidth + kWidth - 1], at + (kWidth - 1) * kLanes, last_lanes);
      });
    };
    for (int i = 0; i < s.addend_count; ++i) {
      for_each_sum(s.addends[i].first, s.addends[i].step,
                   [](Vec& sum, const float* at, auto lanes)
                       PLAIT_SIMD { sum = hn::Add(sum, Read(at, lanes)); });
    }
    for_each_sum(s.c, s.c_step,
                 [](Vec& sum, float* at, auto lanes) PLAIT_SIMD { Write(sum, at, lanes); });
  };
  if constexpr (std::is_same_v<T, float>) {
    const FirstLanes last_lanes{static_cast<size_t>(s.columns % kLanes)};
    if (last_lanes.count != 0) return finish(last_lanes);
  }
  finish(AllLanes{});
}

constexpr auto kStrips = []<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) {
  return std::array{&MultiplyStrip<float, kIndex / kVectors + 1, kIndex % kVectors + 1>...};
}(std::make_integer_sequence<int64_t, kStripRows * kVectors>());

template <class T>
constexpr auto kWholeStrips = []<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) {
  return std::array{&MultiplyStrip<T, kIndex + 1, kVectors>...};
}(std::make_integer_sequence<int64_t, kStripRows>());

auto StripFor(DType dtype, int64_t height, int64_t columns) {
  if (dtype == DType::kF32) return kStrips[(height - 1) * kVectors + (columns - 1) / kLanes];
  return (dtype == DType::kF16 ? kWholeStrips<hwy::float16_t>
                               : kWholeStrips<hwy::bfloat16_t>)[height - 1];
}

// Prefetches what a strip touches only when it ends.
void PrefetchResults(const Strip& s, int64_t row, int64_t height) {
  const auto prefetch = [&](const float* first, int64_t step) {
    for (int64_t r = row; r < row + height; ++r) {
      Unrolled<CeilDiv(kColumns, kPanel)>(
          [&](int64_t line) PLAIT_SIMD { PrefetchAt(first + r * step, line * kAlignment); });
    }
  };
  prefetch(s.c, s.c_step);
  for (int i = 0; i < s.addend_count; ++i) {
    const auto [first, step] = s.addends[i];
    if (step != 0 && first != s.c) prefetch(first, step);
  }
}

void Multiply(const PanelProduct& p) {
  const StridedMatrix& a = p.a;
  const int64_t strips = CeilDiv(a.rows, kStripRows) * CeilDiv(p.columns, kColumns);
  const int64_t b_size = p.b_type == DType::kF32 ? 4 : 2;
  Strip s{.a_row_step = a.row_step,
          .a_column_step = a.column_step,
          .b_step = p.b_step == 0 ? kPanel : p.b_step,
          .panel_step = p.b_step == 0 ? std::max(a.columns, p.packed_rows) * kPanel : kPanel,
          .c_step = p.c_step,
          .prefetcher = {p.next, strips * a.columns}};
  for (int64_t k = 0; k == 0 || k < a.columns; k += kProductLeaf) {
    s.depth = std::min(kProductLeaf, a.columns - k);
    for (int64_t column = 0; column < p.columns; column += kColumns) {
      s.b = static_cast<const std::byte*>(p.b) +
            (column / kPanel * s.panel_step + k * s.b_step + column % kPanel) * b_size;
      s.columns = std::min(kColumns, p.columns - column);
      s.c = p.c + column;
      s.start = {k == 0 && p.start.first != nullptr ? p.start.first + column : nullptr,
                 p.start.step};
      s.addend_count = 0;
      if (k > 0 || p.accumulate) s.addends[s.addend_count++] = {s.c, s.c_step};
      for (const auto [first, step] : p.addends) {
        if (first == nullptr || k + s.depth < a.columns) break;
        s.addends[s.addend_count++] = {first + column, step};
      }
      for (int64_t row = 0; row < a.rows;) {
        // Two medium strips are faster than a full one and a very short one.
        const int64_t left = a.rows - row;
        const int64_t height = left > kStripRows && left < 2 * kStripRows
                                   ? (left + 1) / 2
                                   : std::min(left, kStripRows);
        if (p.next.count > 0) PrefetchResults(s, row, height);
        StripFor(p.b_type, height, s.columns)(s, a.first + row * a.row_step + k * a.column_step,
                                              row);
        row += height;
      }
    }
  }
}

// Says where a copy of a matrix goes. The steps can describe rows as well as packed panels.
struct Panels {
  float* At(int64_t row, uint64_t column) const {
    return first + row * row_step + column / kPanel * panel_step + column % kPanel;
  }

  float* first;
  int64_t row_step;
  int64_t panel_step;
};

template <class T>
HWY_FLATTEN void CopyRowMajor(const FloatMatrix m, const Panels to) {
  const int64_t whole = m.columns & -kPanel;
  for (int64_t i = 0; i < m.rows; ++i) {
    const T* from = static_cast<const T*>(m.first) + i * m.row_step;
    float* panel = to.At(i, 0);
    for (int64_t j = 0; j < whole; j += kPanel, panel += to.panel_step) {
      Unrolled<kPanel / kLanes>([&](int64_t v) PLAIT_SIMD {
        Write(Read(from + j + v * kLanes, AllLanes{}), panel + v * kLanes, AllLanes{});
      });
    }
    for (int64_t j = whole; j < RoundUp(m.columns, kPanel); j += kLanes, panel += kLanes) {
      const FirstLanes lanes{static_cast<size_t>(std::min(m.columns - j, kLanes))};
      Write(j < m.columns ? Read(from + j, lanes) : hn::Zero(kFloats), panel, AllLanes{});
    }
  }
}

template <class T>
HWY_FLATTEN void CopyColumnMajor(const FloatMatrix m, const Panels to) {
  const auto* from = static_cast<const T*>(m.first);
  for (int64_t j = 0; j < RoundUp(m.columns, kPanel); j += kLanes) {
    const int64_t whole = j + kLanes <= m.columns ? m.rows & -kLanes : 0;
    std::array<Vec, kLanes> square;
    for (int64_t i = 0; i < whole; i += kLanes) {
      Unrolled<kLanes>([&](int64_t v) PLAIT_SIMD {
        square[v] = Read(from + (j + v) * m.column_step + i, AllLanes{});
      });
      TransposeSquare(square);
      Unrolled<kLanes>([&](int64_t v)
                           PLAIT_SIMD { Write(square[v], to.At(i + v, j), AllLanes{}); });
    }
    for (int64_t i = whole; i < m.rows; i += kLanes) {
      const int64_t height = std::min(kLanes, m.rows - i);
      Unrolled<kLanes>([&](int64_t v) PLAIT_SIMD {
        const FirstLanes lanes{static_cast<size_t>(height)};
        square[v] =
            j + v < m.columns ? Read(from + (j + v) * m.column_step + i, lanes) : hn::Zero(kFloats);
      });
      TransposeSquare(square);
      Unrolled<kLanes>([&](int64_t v) PLAIT_SIMD {
        if (v < height) Write(square[v], to.At(i + v, j), AllLanes{});
      });
    }
  }
}

template <class T>
void CopyStrided(const FloatMatrix& m, const Panels& to) {
  const auto* from = static_cast<const T*>(m.first);
  for (int64_t i = 0; i < m.rows; ++i) {
    for (int64_t j = 0; j < RoundUp(m.columns, kPanel); ++j) {
      const T value = j < m.columns ? from[i * m.row_step + j * m.column_step] : T{};
      *to.At(i, j) = hwy::ConvertScalarTo<float>(value);
    }
  }
}

void Copy(const FloatMatrix& m, float* to, int64_t row_step, int64_t panel_step) {
  WithStorageType(m.dtype, [&]<class T>(T) {
    if (m.column_step == 1 || m.columns == 1) {
      CopyRowMajor<T>(m, {to, row_step, panel_step});
    } else if (m.row_step == 1) {
      CopyColumnMajor<T>(m, {to, row_step, panel_step});
    } else {
      CopyStrided<T>(m, {to, row_step, panel_step});
    }
  });
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal::cpu {

HWY_EXPORT(Multiply);
HWY_EXPORT(Copy);

void PackPanels(const FloatMatrix& matrix, float* packed) {
  // All the panels of one call are written at once, and the cache holds only a few such streams.
  for (int64_t column = 0; column < matrix.columns; column += kStripColumns) {
    const int64_t width = std::min(kStripColumns, matrix.columns - column);
    HWY_DYNAMIC_DISPATCH(Copy)(matrix.Block(0, column, matrix.rows, width),
                               packed + column * matrix.rows, kPanel, matrix.rows * kPanel);
  }
}

void CopyToRows(const FloatMatrix& matrix, float* to, int64_t to_step) {
  HWY_DYNAMIC_DISPATCH(Copy)(matrix, to, to_step, kPanel);
}

void MultiplyPanels(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }

}  // namespace plait::internal::cpu
#endif
