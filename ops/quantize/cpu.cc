#include <algorithm>

#include "plait/ops/quantize/kernels.h"
#include "plait/ops/quantize/strips.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {
namespace {

static_assert(kTileRows == cpu::kPanel && kProductLeaf % kTileColumns == 0);

constexpr int64_t kBandBytes = kProductLeaf * kTileRows * sizeof(float);

// A product is cut into tasks, each of which rounds its own rows of x.
struct ProductTasks {
  ProductTasks(const Signature& signature, int64_t depth) {
    constexpr int64_t kMostRows = 144;
    constexpr int64_t kMostColumns = 2048;
    constexpr int64_t kTasksEach = 4;
    constexpr int64_t kLeastSharedWork = 1 << 19;
    const Shape& whole = signature.outputs[0].shape;
    const int64_t enough = signature.team == 1 ? 1 : signature.team * kTasksEach;
    int64_t row_cuts = CeilDiv(whole[0], kMostRows);
    int64_t column_cuts = CeilDiv(whole[1], kMostColumns);
    while (true) {
      rows = std::min(RoundUp(CeilDiv(whole[0], row_cuts), cpu::kStripRows), whole[0]);
      columns = RoundUp(CeilDiv(whole[1], column_cuts), 2 * kTileRows);
      across = CeilDiv(whole[1], columns);
      count = CeilDiv(whole[0], rows) * across;
      // Reading the matrix costs as much as multiplying a few rows by it.
      const int64_t work = (rows + cpu::kStripRows) * columns * depth;
      if (count >= enough || work < kLeastSharedWork) return;
      // Rounding a row again costs more than reading a row of the matrix again.
      const bool by_rows = rows > cpu::kStripRows && 16 * rows > columns;
      if (!by_rows && columns == 2 * kTileRows) return;
      ++(by_rows ? row_cuts : column_cuts);
    }
  }

  int64_t rows = 0, columns = 0;  // These are the sizes of one task.
  int64_t across = 0, count = 0;
};

// The result has the bits of an ordinary product with the dequantised matrix.
void MultiplyUnrounded(const cpu::QuantizedProduct& p) {
  auto* panels = reinterpret_cast<float*>(p.scratch);
  for (int64_t column = p.begin; column < p.end; column += cpu::kStripColumns) {
    const int64_t width = std::min(cpu::kStripColumns, p.end - column);
    for (int64_t k = 0; k < p.w.columns; k += kProductLeaf) {
      const int64_t depth = std::min(kProductLeaf, p.w.columns - k);
      for (int64_t j = 0; j < width; j += kTileRows) {
        cpu::WidenBand(p.w, column + j, k, depth, panels + j * depth);
      }
      cpu::MultiplyPanels({.a = {p.x.first + k, p.x.rows, depth, p.x.row_step, 1},
                           .b = panels,
                           .columns = width,
                           .c = p.y + column,
                           .c_step = p.y_step,
                           .accumulate = k > 0});
    }
  }
}

// Writes `count` rows, from `row` on, which are all in one band.
void WidenRows(const QuantizedMatrix& w, int64_t row, int64_t count, float* panel, float* to) {
  for (int64_t k = 0; k < w.columns; k += kProductLeaf) {
    const int64_t depth = std::min(kProductLeaf, w.columns - k);
    cpu::WidenBand(w, row - row % kTileRows, k, depth, panel);
    cpu::Transpose({panel + row % kTileRows, depth, count, kTileRows, 1}, to + k, w.columns);
  }
}

}  // namespace

int64_t QuantizedMatMulKernel::ScratchBytes(const Signature& signature) const {
  if (rounding == Rounding::kNone) return cpu::kStripColumns / kTileRows * kBandBytes;
  const int64_t depth = signature.inputs[0].shape[1];
  return cpu::QuantizedProduct::ScratchBytes(ProductTasks(signature, depth).rows, depth);
}

std::optional<Tiling> QuantizedMatMulKernel::TilingFor(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  const bool few_rows = result[0] <= 4 * cpu::kStripRows;
  Tiling tiling{.inputs = {{0, Tiling::kAll}},
                .units = {4 * cpu::kStripRows, few_rows ? cpu::kStripColumns : 512},
                .work = 2 + signature.inputs[0].shape[1] / (rounding == Rounding::kNone ? 16 : 64),
                .needs_columns = true};
  for (const Layout& part : std::span(signature.inputs).subspan(1)) {
    tiling.inputs.push_back(part.rank() == 0 ? std::vector<int>() : std::vector{1, Tiling::kAll});
  }
  return tiling;
}

KernelFn QuantizedMatMulKernel::ForCpu(const Signature& signature) const {
  const QuantizedMatrix w = QuantizedMatrix::Of(std::span(signature.inputs).subspan(1), bits);
  return [*this, w, tasks = ProductTasks(signature, w.columns), rows = signature.inputs[0].shape[0],
          x_step = signature.inputs[0].strides[0],
          y_step = signature.outputs[0].strides[0]](const KernelContext& context) {
    const bool given = rounding == Rounding::kGiven;
    context.ParallelFor(tasks.count, 1, [&](int64_t task, int64_t /*end*/, int lane) {
      const int64_t row = task / tasks.across * tasks.rows;
      const int64_t column = task % tasks.across * tasks.columns;
      const cpu::QuantizedProduct product{
          .x = {context.input<float>(0) + row * x_step, std::min(tasks.rows, rows - row), w.columns,
                x_step, 1},
          .w = w.At(context, 1),
          .begin = column,
          .end = std::min(column + tasks.columns, w.rows),
          .y = context.output<float>(0) + row * y_step,
          .y_step = y_step,
          .rounding = rounding,
          .x_scale = given ? *context.input<float>(4) : 1,
          .x_zero_point = given ? *context.input<uint8_t>(5) : 0,
          .scratch = context.scratch(lane)};
      (rounding == Rounding::kNone ? MultiplyUnrounded : cpu::MultiplyRounded)(product);
    });
  };
}

int64_t DequantizeKernel::ScratchBytes(const Signature& /*signature*/) { return kBandBytes; }

KernelFn DequantizeKernel::ForCpu(const Signature& signature) const {
  const bool looks_up = signature.inputs.size() > 3;
  return [*this, looks_up, shape = QuantizedMatrix::Of(signature.inputs, bits),
          height = looks_up ? 1 : kTileRows,
          rows = signature.outputs[0].shape[0]](const KernelContext& context) {
    const QuantizedMatrix w = shape.At(context, 0);
    const std::span ids(looks_up ? context.input<int64_t>(3) : nullptr, looks_up ? rows : 0);
    const auto bad = std::ranges::find_if(ids, [&](int64_t id) { return !piece.Accepts(id); });
    if (bad != ids.end()) return context.Fail(BadInput(piece.ErrorMessage(*bad)));
    const auto widen = [&](int64_t begin, int64_t end, int lane) {
      for (int64_t i = begin * height; i < end * height; i += height) {
        const int64_t row = looks_up ? piece.RowOf(ids[i]) : i;
        float* to = context.output<float>(0) + i * w.columns;
        if (row >= 0 && row < w.rows) {
          WidenRows(w, row, height, context.scratch<float>(lane), to);
        } else {
          std::fill_n(to, w.columns, -0.0F);
        }
      }
    };
    context.ParallelFor(rows / height, GrainFor(kTileRows * w.columns), widen);
  };
}

}  // namespace plait::internal
