#include "plait/ops/attention/mask.cuh"

namespace plait::internal::cuda::tiled::attention {
namespace {

__global__ void __launch_bounds__(kThreads) SummariseCells(const __grid_constant__ Mask mask) {
  const auto& [batches, heads, down, across] = mask.cell_counts;
  const Operand& elements = mask.elements;
  ForEachBlockTask(int64_t{batches} * heads * down * across, [&](int64_t cell) {
    const int64_t band = cell / across, matrix = band / down;
    const Corner corner{static_cast<int>(matrix / heads), static_cast<int>(matrix % heads),
                        static_cast<int>(band % down * kCell),
                        static_cast<int>(cell % across * kCell + Thread() % kCell)};
    const int rows = corner.column >= elements.columns ? 0
                     : elements.strides[2] == 0 ? 1
                                                : Clamp(elements.rows - corner.row, 0, kCell);
    bool shows = false, changes = false;
    WithBias(elements.dtype, [&](const auto& bias_of) {
      for (auto row = static_cast<int>(Thread() / kCell); row < rows; row += kThreads / kCell) {
        const float bias = bias_of(elements.At<std::byte>(corner) + row * elements.strides[2]);
        shows |= bias != -kInfinity;
        changes |= bias != 0;
      }
    });
    const unsigned summary =
        (AnyInBlock(shows) ? kShows : 0) | (AnyInBlock(changes) ? kChanges : 0);
    if (Thread() == 0) mask.cells.first[cell] = static_cast<std::byte>(summary);
  });
}

}  // namespace

void Mask::Start(const Stream& stream, const std::byte* address) {
  elements.Bind(address);
  if (cells.rows == 0) return;
  cells.Bind(stream.scratch(scratch_offset));
  const auto& [batches, heads, down, across] = cell_counts;
  stream.Launch(SummariseCells, {int64_t{batches} * heads * down * across, kThreads}, *this);
}

}  // namespace plait::internal::cuda::tiled::attention
