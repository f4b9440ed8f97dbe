#include <algorithm>

#include "plait/ops/matmul/join.h"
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
  explicit ProductTasks(const Signature& signature) {
    // Reading the matrix from memory takes as long as multiplying this many rows by it.
    constexpr int64_t kRowsInRead = 16;
    // Rounding a row of x again costs as much as reading this many rows of the matrix again.
    constexpr int64_t kCostOfRow = 24;
    constexpr int64_t kLeastSharedWork = 1 << 20;
    // More tasks let a fast core make up for a slow one, but each starts with no data in flight.
    constexpr int64_t kWorkForOneMore = 1 << 22;
    constexpr int64_t kMostEach = 4;
    constexpr int64_t kMostResults = 1 << 16;
    constexpr int64_t kMostRows = 144;  // Their rounded copy stays in the L2 cache.
    constexpr int64_t kMostColumns = 2048;
    const Shape& whole = signature.outputs[0].shape;
    const int64_t team = signature.team;
    const int64_t work = (whole[0] + kRowsInRead) * whole[1] * signature.inputs[0].shape[1];
    const int64_t enough =
        team == 1
            ? 1
            : std::min(team * std::clamp<int64_t>(work / team / kWorkForOneMore, 1, kMostEach),
                       work / kLeastSharedWork * 2);
    for (int64_t down = CeilDiv(whole[0], kMostRows), parts = CeilDiv(whole[1], kMostColumns);;) {
      rows = CeilDiv(whole[0], down);
      columns = RoundUp(CeilDiv(whole[1], parts), 2 * kTileRows);
      across = CeilDiv(whole[1], columns);
      count = CeilDiv(whole[0], rows) * across;
      const bool even = count % team == 0 || count > kMostEach * team || enough < team;
      const bool by_rows = rows > 2 * kRowsInRead && rows * kCostOfRow > columns;
      if (count >= enough && even && rows * columns <= kMostResults) return;
      if (!by_rows && columns == 2 * kTileRows) return;
      ++(by_rows ? down : parts);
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
      cpu::PanelProduct part{.a = {p.x.first + k, p.x.rows, depth, p.x.row_step, 1},
                             .b = panels,
                             .columns = width,
                             .c = p.y + column,
                             .c_step = p.y_step,
                             .accumulate = k > 0};
      for (int i = 0; const auto [first, step] : p.addends) {
        if (first != nullptr && k + depth == p.w.columns) {
          part.addends[i++] = {first + column, step};
        }
      }
      cpu::MultiplyPanels(part);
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
  return cpu::QuantizedProduct::ScratchBytes(ProductTasks(signature).rows,
                                             signature.inputs[0].shape[1]);
}

bool QuantizedMatMulKernel::Join(const KernelPair& pair, Instruction& joined) {
  const auto* product = pair.producer.kernel.As<QuantizedMatMulKernel>();
  if (pair.on_gpu || product == nullptr || product->addends == cpu::PanelProduct::kMaxAddends ||
      pair.needed(pair.producer.outputs[0])) {
    return false;
  }
  const std::optional<Operand> term = TermAddedToProduct(pair);
  if (!term || term->dtype() != DType::kF32 || !term->layout.IsDense(1)) return false;
  joined.kernel = QuantizedMatMulKernel{product->bits, product->rounding, product->addends + 1};
  joined.inputs = pair.producer.inputs;
  joined.inputs.push_back(*term);
  joined.outputs = {pair.consumer.outputs[0].With(pair.producer.outputs[0].layout)};
  return true;
}

// A chain's tiles are the product's own tasks.
std::optional<Tiling> QuantizedMatMulKernel::TilingFor(const Signature& signature) const {
  const ProductTasks tasks(signature);
  Tiling tiling{.inputs = {{0, Tiling::kAll}},
                .units = {tasks.rows, RoundUp(tasks.columns, cpu::kStripColumns)},
                .work = CeilDiv(signature.inputs[0].shape[1], 16) + 1};
  for (const Layout& part : std::span(signature.inputs).subspan(1)) {
    tiling.inputs.push_back(part.rank() == 0 ? std::vector<int>() : std::vector{1, Tiling::kAll});
  }
  std::fill(tiling.inputs.end() - addends, tiling.inputs.end(), std::vector{0, 1});
  return tiling;
}

KernelFn QuantizedMatMulKernel::ForCpu(const Signature& signature) const {
  cpu::QuantizedProduct whole{
      .x = {nullptr, signature.inputs[0].shape[0], signature.inputs[0].shape[1],
            signature.inputs[0].strides[0], 1},
      .w = QuantizedMatrix::Of(std::span(signature.inputs).subspan(1), bits),
      .y_step = signature.outputs[0].strides[0],
      .rounding = rounding};
  const int first_addend = Count(signature.inputs) - addends;
  for (int i = 0; i < addends; ++i) {
    whole.addends[i].step = signature.inputs[first_addend + i].strides[0];
  }
  return
      [*this, whole, first_addend, tasks = ProductTasks(signature)](const KernelContext& context) {
        context.ParallelFor(tasks.count, 1, [&](int64_t task, int64_t /*end*/, int lane) {
          const int64_t row = task / tasks.across * tasks.rows;
          cpu::QuantizedProduct p = whole;
          p.x.first = context.input<float>(0) + row * p.x.row_step;
          p.x.rows = std::min(tasks.rows, p.x.rows - row);
          p.w = p.w.At(context, 1);
          p.begin = task % tasks.across * tasks.columns;
          p.end = std::min(p.begin + tasks.columns, p.w.rows);
          p.y = context.output<float>(0) + row * p.y_step;
          p.scratch = context.scratch(lane);
          if (rounding == Rounding::kGiven) {
            p.x_scale = *context.input<float>(4);
            p.x_zero_point = *context.input<uint8_t>(5);
          }
          for (int i = 0; i < addends; ++i) {
            p.addends[i].first = context.input<float>(first_addend + i) + row * p.addends[i].step;
          }
          (rounding == Rounding::kNone ? MultiplyUnrounded : cpu::MultiplyRounded)(p);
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
