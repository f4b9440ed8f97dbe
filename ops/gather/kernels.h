#pragma once

#include <string>

#include "plait/ops/elementwise/integer.h"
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
  bool accumulates = false;  // The result is f32. It is also a third input, and is added to.

  static std::string_view name() { return "gather_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// table [outer, rows, inner], ids [N], rows [outer, N, inner] -> the new table. All but the ids are
// f32, or all are i64.
struct ScatterKernel : TablePiece {
  // These are in the order of `ScatterReduction`.
  enum Combine : uint8_t { kReplace, kAdd, kMultiply, kLarger, kSmaller };

  // A NaN is both the largest and the smallest value.
  template <class T>
  constexpr T Chosen(T old, T fresh) const {
    const bool is_nan = old != old;  // NOLINT(misc-redundant-expression)
    const bool stays = is_nan || (combine == kLarger ? fresh <= old : old <= fresh);
    return combine != kReplace && stays ? old : fresh;
  }
  constexpr float Combined(float old, float fresh) const {
    return combine == kAdd ? old + fresh : combine == kMultiply ? old * fresh : Chosen(old, fresh);
  }
  constexpr int64_t Combined(int64_t old, int64_t fresh) const {
    if (combine != kAdd && combine != kMultiply) return Chosen(old, fresh);
    return (combine == kAdd ? Integer(old) + fresh : Integer(old) * fresh).WrappedTo(dtype);
  }

  static std::string_view name() { return "scatter"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;

  Combine combine;
  DType dtype;  // Integers wrap to this type.
};

}  // namespace plait::internal
