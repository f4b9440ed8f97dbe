// Defines a plain array of doubles, for expected values. It shares no code with Plait's kernels.
#pragma once

#include <functional>
#include <vector>

#include "plait/plait.h"

namespace plait::test {

using Index = std::vector<int64_t>;

struct Array {
  static Array Tabulate(const Shape& shape, const std::function<double(const Index&)>& value);
  static Array Of(const Tensor& tensor);

  // Indices line up at the back and axes of one element repeat, so this broadcasts.
  double operator[](const Index& index) const;
  int rank() const { return static_cast<int>(shape.size()); }

  // Returns the values rounded to a float type, or truncated to any other.
  Tensor ToTensor(DType dtype = DType::kF32) const;

  Shape shape;
  std::vector<double> values;
};

// Calls `visit` for each index, in row-major order.
void ForEachIndex(const Shape& shape, const std::function<void(const Index&)>& visit);

// Returns values that are uniform in [low, high), and the same for the same seed.
Array Random(const Shape& shape, unsigned seed, double low = -2, double high = 2);

}  // namespace plait::test
