// Multiplies f32 matrices whose right side is packed in panels. A weight can then be packed once,
// and a product needs no preparation, for which oneDNN takes milliseconds.
#pragma once

#include <cstdint>

namespace plait::internal::cpu {

// A packed [k, n] matrix is [ceil(n / kPanel), k, kPanel], with zeros past its last column.
inline constexpr int64_t kPanel = 16;

struct StridedMatrix {
  const float* first;
  int64_t rows, columns;
  int64_t row_step, column_step;
};

void PackPanels(const StridedMatrix& matrix, float* packed);

// Writes the transpose of a matrix with dense rows. Both its sides are multiples of kPanel.
void Transpose(const StridedMatrix& matrix, float* to, int64_t to_step);

// Describes c = a b, where c has dense rows and nothing is empty. The order of a sum depends only
// on its length, so results do not change with how c is cut into tiles.
struct PanelProduct {
  StridedMatrix a;
  const float* b;
  int64_t columns;
  float* c;
  int64_t c_step;
  bool accumulate = false;  // It computes c += a b.
  // If this is set, b is not packed. Its rows are this far apart, and padded to whole panels.
  int64_t b_step = 0;
};

void MultiplyPanels(const PanelProduct& product);

}  // namespace plait::internal::cpu
