#include <algorithm>

#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/cpu/walk.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {
namespace {

// Tiles of these multiples fill the registers of every instruction set.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 4 * cpu::kPanel;

cpu::StridedMatrix LastTwoAxes(const Layout& batch) {
  return {nullptr, batch.shape.end()[-2], batch.shape.back(), batch.strides.end()[-2],
          batch.strides.back()};
}

Layout Matrices(const Layout& batch) { return batch.Leading(batch.rank() - 2); }

// A vector unit does about sixteen multiply-adds in the time that a memory-bound kernel takes for
// one element.
int64_t WorkOf(int64_t depth) { return 1 + CeilDiv(depth, 16); }

// Returns a size near `wanted` that divides `total` into about equal parts.
int64_t EvenPart(int64_t total, int64_t wanted, int64_t unit) {
  return RoundUp(CeilDiv(total, CeilDiv(total, wanted)), unit);
}

}  // namespace

KernelFn PackKernel::ForCpu(const Signature& signature) {
  const cpu::Walk batch = {Matrices(signature.inputs[0]), Matrices(signature.outputs[0])};
  return [batch, b = LastTwoAxes(signature.inputs[0])](const KernelContext& context) {
    const int64_t panels = CeilDiv(b.columns, cpu::kPanel);
    const auto pack = [&](int64_t begin, int64_t end, int /*lane*/) {
      batch.ForEach(begin / panels, CeilDiv(end, panels), [&](int64_t matrix, const auto& at) {
        const int64_t first = std::max<int64_t>(begin - matrix * panels, 0) * cpu::kPanel;
        cpu::StridedMatrix part = b;
        part.first = cpu::At(context.input<float>(0), at[0]) + first * b.column_step;
        part.columns = std::min((end - matrix * panels) * cpu::kPanel, b.columns) - first;
        PackPanels(part, reinterpret_cast<float*>(context.output(0) + at[1]) + first * b.rows);
      });
    };
    context.ParallelFor(batch.size() * panels, GrainFor(b.rows * cpu::kPanel), pack);
  };
}

Tiling PackedMatMulKernel::TilingFor(const Signature& signature) {
  const Shape& b = signature.inputs[1].shape;
  Tiling tiling = Tiling::Pointwise(signature);
  tiling.inputs[1].end()[-2] = tiling.inputs[1].back();
  tiling.inputs[0].back() = tiling.inputs[1].back() = Tiling::kAll;
  tiling.units.end()[-2] = kTileRows;
  tiling.units.back() = kTileColumns;
  tiling.work = WorkOf(b.back());
  tiling.needs_columns = std::min(b.back(), b.end()[-2]) > kThin;
  return tiling;
}

KernelFn PackedMatMulKernel::ForCpu(const Signature& signature) {
  const cpu::Walk batch = {Matrices(signature.inputs[0]), Matrices(signature.inputs[1]),
                           Matrices(signature.outputs[0])};
  const cpu::StridedMatrix a = LastTwoAxes(signature.inputs[0]);
  const cpu::StridedMatrix c = LastTwoAxes(signature.outputs[0]);
  const int64_t rows = EvenPart(c.rows, 144, kTileRows);
  const int64_t down = CeilDiv(c.rows, rows);
  const int64_t shares =
      signature.team == 1 ? 1 : CeilDiv(4 * int64_t{signature.team}, batch.size() * down);
  const int64_t columns =
      EvenPart(c.columns, std::min<int64_t>(CeilDiv(c.columns, shares), 512), kTileColumns);
  const int64_t across = CeilDiv(c.columns, columns);
  const int64_t grain =
      GrainFor(std::min(rows, c.rows) * std::min(columns, c.columns) * WorkOf(a.columns));

  return [=](const KernelContext& context) {
    const auto multiply = [&](int64_t tile, const cpu::Walk::Offsets& at) {
      // Neighbouring tiles share their columns of b, which is the side that comes from memory.
      const int64_t row = tile % down * rows;
      const int64_t column = tile / down % across * columns;
      cpu::StridedMatrix part = a;
      part.first = cpu::At(context.input<float>(0), at[0]) + row * a.row_step;
      part.rows = std::min(rows, c.rows - row);
      cpu::MultiplyPanels(
          {part, cpu::At(context.input<float>(1), at[1]) + column * a.columns,
           std::min(columns, c.columns - column),
           reinterpret_cast<float*>(context.output(0) + at[2]) + row * c.row_step + column,
           c.row_step});
    };
    const int64_t each = down * across;
    context.ParallelFor(batch.size() * each, grain, [&](int64_t begin, int64_t end, int /*lane*/) {
      batch.ForEach(begin / each, CeilDiv(end, each), [&](int64_t matrix, const auto& at) {
        const int64_t last = std::min(end, (matrix + 1) * each);
        for (int64_t tile = std::max(begin, matrix * each); tile < last; ++tile) multiply(tile, at);
      });
    });
  };
}

}  // namespace plait::internal
