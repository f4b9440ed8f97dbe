// Multiplies blocks of f32 matrices on one thread, and arranges matrices for that.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "plait/runtime/base/dtype.h"

namespace plait::internal::cpu {

// A packed [k, n] matrix is [ceil(n / kPanel), k, kPanel], with zeros past its last column.
inline constexpr int64_t kPanel = 16;

// Blocks whose sides are multiples of these fill the registers of every instruction set.
inline constexpr int64_t kStripRows = 6;
inline constexpr int64_t kStripColumns = 4 * kPanel;

// Steps are counted in elements.
struct StridedMatrix {
  const float* first;
  int64_t rows, columns;
  int64_t row_step, column_step;
};

// This is a strided matrix of any float type.
struct FloatMatrix {
  FloatMatrix Transposed() const { return {first, columns, rows, column_step, row_step, dtype}; }
  int64_t ByteOffset(int64_t row, int64_t column) const {
    return (row * row_step + column * column_step) * SizeOf(dtype);
  }
  FloatMatrix Block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    const std::byte* corner = static_cast<const std::byte*>(first) + ByteOffset(row, column);
    return {corner, height, width, row_step, column_step, dtype};
  }

  const void* first;
  int64_t rows, columns;
  int64_t row_step, column_step;
  DType dtype = DType::kF32;
};

void PackPanels(const FloatMatrix& matrix, float* packed);

// Copies a matrix to dense f32 rows that are `to_step` apart, and pads them to whole panels.
void CopyToRows(const FloatMatrix& matrix, float* to, int64_t to_step);

inline void Transpose(const StridedMatrix& m, float* to, int64_t to_step) {
  CopyToRows({m.first, m.columns, m.rows, m.column_step, m.row_step}, to, to_step);
}

// Describes `count` ranges of memory that are `step` bytes apart. They need not exist.
struct Runs {
  uintptr_t first;
  int64_t count;
  int64_t bytes;
  int64_t step;
};

// Describes c = a b, where c has dense rows and is not empty. Sums are in the order of sum_order.h.
struct PanelProduct {
  // This is a matrix of c's shape with dense rows. A step of 0 repeats one row.
  struct Addend {
    const float* first = nullptr;
    int64_t step = 0;
  };
  static constexpr int kMaxAddends = 2;

  StridedMatrix a;
  const void* b;
  int64_t columns;
  float* c;
  int64_t c_step;
  bool accumulate = false;  // It computes c += a b.
  // If this is set, b is not packed. Its rows are this far apart, and padded to whole panels.
  int64_t b_step = 0;
  // If this is set, b is some of the rows of a packed matrix that has this many.
  int64_t packed_rows = 0;
  // Those that are set are added to the result, one after the other.
  std::array<Addend, kMaxAddends> addends{};
  // Unless this is empty, it is prefetched during the product, and so are c and the addends.
  Runs next{};
  // A half b is widened in registers. It must have a multiple of kStripColumns columns.
  DType b_type = DType::kF32;
  // If this is set, the first leaf's chain starts from it, and not from zero.
  Addend start{};
};

void MultiplyPanels(const PanelProduct& product);

}  // namespace plait::internal::cpu
