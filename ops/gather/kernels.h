#pragma once

#include <string>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// All operands are dense, and ids are i64. This piece of the table has the rows from `first_row`
// on, out of `total_rows`.
struct TablePiece {
  constexpr bool Accepts(int64_t id) const { return id >= -total_rows && id < total_rows; }
  std::string ErrorMessage(int64_t id) const {
    return "id " + std::to_string(id) + " is out of range for an axis of " +
           std::to_string(total_rows);
  }
  // Returns the id's row within this piece. It is out of range if another piece has the row.
  constexpr int64_t RowOf(int64_t id) const { return (id < 0 ? id + total_rows : id) - first_row; }

  int64_t first_row;
  int64_t total_rows;
};

// table [outer, rows, inner], ids [N] -> [outer, N, inner]. The rows of other pieces are zeros.
// Only the CPU kernel can convert to another dtype.
struct GatherKernel : TablePiece {
  static std::string_view name() { return "gather"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// dy [outer, N, inner], ids [N] -> [outer, rows, inner], summed in f32 and in the order of the ids.
// On a CPU both are f32. On a GPU the result is f32 or of dy's type.
struct GatherGradKernel : TablePiece {
  static std::string_view name() { return "gather_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
