#include "plait/runtime/cpu/wavefront.h"

#include <algorithm>

#include "plait/runtime/base/shape.h"

namespace plait::internal::cpu {

void Wavefront(const KernelContext& context, int64_t grids, int64_t rows, int64_t columns,
               absl::FunctionRef<void(const TileBlock&, int)> visit) {
  // Threads idle on the first and last few antidiagonals, so there must be many.
  const int64_t team = context.team;
  const int64_t parts = grids % team == 0 || grids >= 8 * team ? 1 : CeilDiv(32 * team, grids);
  const int64_t down = std::min(parts, rows);
  const int64_t across = std::min(parts, columns);
  for (int64_t diagonal = 0; diagonal < down + across - 1; ++diagonal) {
    const int64_t top = std::max<int64_t>(diagonal - across + 1, 0);
    const int64_t blocks = std::min(diagonal + 1, down) - top;
    context.ParallelFor(grids * blocks, 1, [&](int64_t task, int64_t /*end*/, int lane) {
      const int64_t i = top + task % blocks;
      const int64_t j = diagonal - i;
      visit({task / blocks, rows * i / down, rows * (i + 1) / down, columns * j / across,
             columns * (j + 1) / across},
            lane);
    });
  }
}

}  // namespace plait::internal::cpu
