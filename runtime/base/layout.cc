#include "plait/runtime/base/layout.h"

#include <algorithm>
#include <utility>

namespace plait::internal {

Layout Layout::Dense(DType dtype, Shape shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (int axis = Count(shape) - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {dtype, std::move(shape), std::move(strides)};
}

bool Layout::IsDense(int first_axis) const {
  if (size() == 0) return true;
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= first_axis; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Layout Layout::Slice(int axis, int64_t begin, int64_t length) const {
  Layout part = *this;
  part.shape[axis] = length;
  if (part.size() > 0) part.offset += begin * strides[axis];
  return part;
}

Layout Layout::Slice(const Box& box) const {
  Layout part{dtype, box.shape, strides, offset};
  if (part.size() == 0) return part;
  for (int axis = 0; axis < rank(); ++axis) part.offset += box.begin[axis] * strides[axis];
  return part;
}

Layout Layout::Permute(std::span<const int> axes) const {
  Layout result{dtype, {}, {}, offset};
  for (const int axis : axes) {
    result.shape.push_back(shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

Layout Layout::Transposed() const {
  Layout result = *this;
  std::swap(result.shape.end()[-2], result.shape.back());
  std::swap(result.strides.end()[-2], result.strides.back());
  return result;
}

Layout Layout::Leading(int count) const {
  Layout result = *this;
  result.shape.resize(count);
  result.strides.resize(count);
  return result;
}

Layout Layout::Broadcast(const Shape& target) const {
  Layout result{dtype, target, Shape(target.size(), 0), offset};
  const int added = Count(target) - rank();
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == target[added + axis]) result.strides[added + axis] = strides[axis];
  }
  return result;
}

Layout Layout::WithoutRepeats(int count) const {
  Layout result = *this;
  for (int axis = 0; axis < count; ++axis) {
    if (strides[axis] == 0) result.shape[axis] = 1;
  }
  return result;
}

std::optional<Layout> Layout::Reshape(const Shape& target) const {
  Layout result = Dense(dtype, target);
  result.offset = offset;
  if (IsDense()) return result;
  // Working from the last axis, this assigns runs of evenly spaced elements to the target's axes.
  int source = rank() - 1;
  int64_t run = 1;
  int64_t stride = 1;
  for (int axis = Count(target) - 1; axis >= 0; --axis) {
    for (; run % target[axis] != 0; --source) {
      if (shape[source] == 1) continue;
      if (run == 1) stride = strides[source];
      if (strides[source] != run * stride) return std::nullopt;
      run *= shape[source];
    }
    result.strides[axis] = stride;
    stride *= target[axis];
    run /= target[axis];
  }
  return result;
}

std::vector<Layout> MergeAxes(std::span<const Layout> views) {
  std::vector<Layout> merged;
  for (const Layout& view : views) merged.push_back({view.dtype, {1}, {1}, view.offset});
  for (int axis = 0; axis < views[0].rank(); ++axis) {
    const int64_t size = views[0].shape[axis];
    if (size == 1) continue;
    const auto continues = [&](const Layout& so_far, const Layout& view) {
      return so_far.shape.back() == 1 || so_far.strides.back() == size * view.strides[axis];
    };
    const bool joins = std::ranges::equal(merged, views, continues);
    for (size_t k = 0; k < views.size(); ++k) {
      (joins ? merged[k].shape.back() : merged[k].shape.emplace_back(1)) *= size;
      (joins ? merged[k].strides.back() : merged[k].strides.emplace_back()) =
          views[k].strides[axis];
    }
  }
  return merged;
}

}  // namespace plait::internal
