#include "plait/tests/support/array.h"

#include <cmath>
#include <random>

#include "plait/tests/support/checks.h"

namespace plait::test {

void ForEachIndex(const Shape& shape, const std::function<void(const Index&)>& visit) {
  Index index(shape.size());
  for (int64_t left = ElementCount(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis > 0 && ++index[axis - 1] == shape[axis - 1]; --axis) {
      index[axis - 1] = 0;
    }
  }
}

Array Array::Tabulate(const Shape& shape, const std::function<double(const Index&)>& value) {
  Array array{shape};
  ForEachIndex(shape, [&](const Index& index) { array.values.push_back(value(index)); });
  return array;
}

Array Array::Of(const Tensor& tensor) { return {tensor.shape(), Ok(tensor.Values<double>())}; }

double Array::operator[](const Index& index) const {
  const size_t skipped = index.size() - shape.size();
  int64_t at = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    at = at * shape[axis] + (shape[axis] == 1 ? 0 : index[skipped + axis]);
  }
  return values[at];
}

Tensor Array::ToTensor(DType dtype) const {
  std::vector<double> stored = values;
  for (double& value : stored) value = IsFloat(dtype) ? value : std::trunc(value);
  return Ok(Ok(Tensor::Of(shape, std::move(stored))).To(dtype));
}

Array Random(const Shape& shape, unsigned seed, double low, double high) {
  std::mt19937 bits(seed);
  return Array::Tabulate(
      shape, [&](const Index&) { return low + (high - low) * std::ldexp(bits(), -32); });
}

}  // namespace plait::test
