// Shares out work on a grid of tiles whose results are summed along both its rows and its columns.
#pragma once

#include <absl/functional/function_ref.h>

#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal::cpu {

// This is a rectangle of the tiles of one grid.
struct TileBlock {
  int64_t grid;
  int64_t first_row, end_row;
  int64_t first_column, end_column;
};

// Cuts each of `grids` independent grids into blocks, and calls `visit(block, lane)` for each. A
// block runs after those above it and those to its left. So if `visit` takes its tiles in order,
// each row and each column is summed in order, without locks, whatever the number of threads.
void Wavefront(const KernelContext& context, int64_t grids, int64_t rows, int64_t columns,
               absl::FunctionRef<void(const TileBlock&, int)> visit);

}  // namespace plait::internal::cpu
