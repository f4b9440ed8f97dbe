// Describes a matrix product on a GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "plait/runtime/base/layout.h"

namespace plait::internal::cuda {

// Describes c = a b, summed in f32 and rounded once. The shapes are [..., M, K], [..., K, N] and
// [..., M, N], with equal leading axes. The inputs may have any strides, and are of float types or
// both i64. The rows of c are dense.
struct Product {
  // Returns whether a kernel without tensor cores finishes it in the time that a few launches take.
  bool small() const {
    return c.size() <= (int64_t{1} << 27) / std::max<int64_t>(a.shape.back(), 1);
  }

  Layout a, b, c;
  std::optional<DType> bias;
  bool has_addend = false;
  bool has_scales = false;
  // These two go on with a running sum, as `MatMulKernel` describes. Only Plait's own kernel has a
  // start, which is f32 and has dense rows.
  bool accumulates = false;
  std::optional<Layout> start;
};

// Each points to the first element, and is as aligned as its layout's offset implies.
struct ProductOperands {
  const std::byte* a;
  const std::byte* b;
  std::byte* c;
  const std::byte* addend = nullptr;  // It has the layout of c, and may be c.
  const std::byte* bias = nullptr;    // This aligned row is added to every row.
  const float* scales = nullptr;      // These factors of a b and of the addend are on the GPU.
  const std::byte* start = nullptr;
};

}  // namespace plait::internal::cuda
