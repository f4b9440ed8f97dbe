#include <algorithm>
#include <cstring>

#include "plait/ops/gather/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal {
namespace {

// Fails the run at the first id that is out of range.
bool CheckIds(const KernelContext& context, int64_t count, const TablePiece& piece) {
  const std::span ids(context.input<int64_t>(1), count);
  const auto bad = std::ranges::find_if(ids, [&](int64_t id) { return !piece.Accepts(id); });
  if (bad == ids.end()) return true;
  context.Fail(BadInput(piece.ErrorMessage(*bad)));
  return false;
}

// Each thread owns a range of the table's rows. It calls `start` for their elements, and then
// `write` for each id that falls in the range, with the offsets of its source and its target.
template <class Start, class Write>
KernelFn WriteRows(const TablePiece& piece, const Signature& signature, Start start, Write write) {
  return [=, count = signature.inputs[1].size(),
          shape = signature.outputs[0].shape](const KernelContext& context) {
    const int64_t rows = shape[1];
    const int64_t inner = shape[2];
    if (!CheckIds(context, count, piece)) return;
    const int64_t grain =
        std::max(CeilDiv(shape[0] * rows, int64_t{4} * context.team), GrainFor(inner));
    context.ParallelFor(shape[0] * rows, grain, [&](int64_t begin, int64_t end, int /*lane*/) {
      start(context, begin * inner, end * inner);
      for (int64_t outer = begin / rows; outer * rows < end; ++outer) {
        for (int64_t i = 0; i < count; ++i) {
          const int64_t row = piece.RowOf(context.input<int64_t>(1)[i]);
          const int64_t target = outer * rows + row;
          if (row < 0 || row >= rows || target < begin || target >= end) continue;
          write(context, (outer * count + i) * inner, target * inner, inner);
        }
      }
    });
  };
}

}  // namespace

KernelFn GatherKernel::ForCpu(const Signature& signature) const {
  const Layout& table = signature.inputs[0];
  const Layout& result = signature.outputs[0];
  return [*this, table, result,
          convert = cpu::Casting(table.dtype, result.dtype)](const KernelContext& context) {
    const int64_t rows = table.shape[1];
    const int64_t count = result.shape[1];
    const int64_t inner = result.shape[2];
    const int64_t from_width = SizeOf(table.dtype);
    const int64_t to_width = SizeOf(result.dtype);
    if (!CheckIds(context, count, *this)) return;
    context.ParallelFor(
        result.shape[0] * count, GrainFor(inner), [&](int64_t begin, int64_t end, int /*lane*/) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t row = RowOf(context.input<int64_t>(1)[i % count]);
            std::byte* to = context.output(0) + i * inner * to_width;
            if (row >= 0 && row < rows) {
              convert(context.input(0) + (i / count * rows + row) * inner * from_width, from_width,
                      to, to_width, inner);
            } else if (result.dtype == DType::kF32) {
              // Adding -0 keeps the sign of a zero in the sum of the pieces.
              std::fill_n(reinterpret_cast<float*>(to), inner, -0.0F);
            } else {
              std::memset(to, 0, inner * to_width);
            }
          }
        });
  };
}

KernelFn GatherGradKernel::ForCpu(const Signature& signature) const {
  return WriteRows(
      *this, signature,
      [*this](const KernelContext& context, int64_t begin, int64_t end) {
        if (accumulates) return;
        std::fill(context.output<float>(0) + begin, context.output<float>(0) + end, 0.0F);
      },
      [](const KernelContext& context, int64_t from, int64_t to, int64_t count) {
        const float* dy = context.input<float>(0) + from;
        float* sums = context.output<float>(0) + to;
        for (int64_t k = 0; k < count; ++k) sums[k] += dy[k];
      });
}

KernelFn ScatterKernel::ForCpu(const Signature& signature) const {
  const auto prepare = [&]<class T>(T) {
    return WriteRows(
        *this, signature,
        [](const KernelContext& context, int64_t begin, int64_t end) {
          std::copy_n(context.input<T>(0) + begin, end - begin, context.output<T>(0) + begin);
        },
        [*this](const KernelContext& context, int64_t from, int64_t to, int64_t count) {
          const T* fresh = context.input<T>(2) + from;
          T* row = context.output<T>(0) + to;
          for (int64_t k = 0; k < count; ++k) row[k] = Combined(row[k], fresh[k]);
        });
  };
  return IsFloat(dtype) ? prepare(float{}) : prepare(int64_t{});
}

}  // namespace plait::internal
