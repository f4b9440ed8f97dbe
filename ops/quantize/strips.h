// Multiplies and widens blocks of a quantised matrix on one thread.
#pragma once

#include "plait/ops/quantize/kernels.h"
#include "plait/runtime/cpu/panels.h"

namespace plait::internal::cpu {

// Describes the columns from `begin` up to `end` of y = x w^T. Both are multiples of kTileRows.
struct QuantizedProduct {
  // Returns the scratch that `MultiplyRounded` needs for this many rows of x.
  static int64_t ScratchBytes(int64_t rows, int64_t depth) {
    return (rows + kStripRows) * (2 * depth + depth / kTileColumns * 8);
  }

  StridedMatrix x;  // Its rows are dense.
  QuantizedMatrix w;
  int64_t begin, end;
  float* y;
  int64_t y_step;
  Rounding rounding;
  float x_scale;
  int32_t x_zero_point;
  std::byte* scratch;
  // Those that are set are added to y in turn. They start at its column 0.
  std::array<PanelProduct::Addend, PanelProduct::kMaxAddends> addends;
};

// Rounds x and multiplies in integers. Every instruction set has the same exact sum for each run of
// elements that share their scales, and adds the runs in one chain of multiply-adds.
void MultiplyRounded(const QuantizedProduct& product);

// Writes `depth` columns, from column `k` on, of the band of rows that starts at `row`, as a panel
// [depth, kTileRows]. Both `k` and `depth` are multiples of kTileColumns.
void WidenBand(const QuantizedMatrix& w, int64_t row, int64_t k, int64_t depth, float* panel);

}  // namespace plait::internal::cpu
