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

// Describes c = a b, where c has dense rows and nothing is empty. The order of a sum depends only
// on its length, so results do not change with how c is cut into tiles.
struct PanelProduct {
  StridedMatrix a;
  const float* packed_b;
  int64_t columns;
  float* c;
  int64_t c_step;
};

void MultiplyPanels(const PanelProduct& product);

}  // namespace plait::internal::cpu
