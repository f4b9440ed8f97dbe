#include "plait/runtime/base/shape.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include <absl/strings/str_join.h>

#include "plait/runtime/base/status.h"

namespace plait {

int64_t ElementCount(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string ToString(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

namespace internal {

absl::Status CheckShape(const Shape& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  if (Count(shape) > kMaxRank) {
    return PastLimit("rank ", shape.size(), " is past the limit of ", kMaxRank);
  }
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) return BadInput("shape ", ToString(shape), " has a negative size");
    if (size > kMaxElements / count) {
      return PastLimit("shape ", ToString(shape), " is past the limit of 2^48 elements");
    }
    count *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

absl::StatusOr<int> ResolveAxis(int64_t axis, int rank) {
  if (rank == 0) return BadInput("axis ", axis, " is out of range: a scalar has no axes");
  if (axis < -rank || axis >= rank) {
    return BadInput("axis ", axis, " is out of range for rank ", rank, " (valid: ", -rank, " to ",
                    rank - 1, ")");
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  auto size = result.end() - Count(shorter);
  for (const int64_t other : shorter) {
    if (*size != other && *size != 1 && other != 1) {
      return BadInput("shapes ", ToString(a), " and ", ToString(b), " do not broadcast");
    }
    if (*size == 1) *size = other;
    ++size;
  }
  return result;
}

Box Box::Intersect(const Box& other) const {
  Box both = *this;
  for (int axis = 0; axis < Count(shape); ++axis) {
    const int64_t end = std::min(begin[axis] + shape[axis], other.begin[axis] + other.shape[axis]);
    both.begin[axis] = std::max(begin[axis], other.begin[axis]);
    both.shape[axis] = std::max<int64_t>(end - both.begin[axis], 0);
  }
  return both;
}

Box Box::Within(const Box& outer) const {
  Box relative = *this;
  for (int axis = 0; axis < Count(shape); ++axis) relative.begin[axis] -= outer.begin[axis];
  return relative;
}

}  // namespace internal
}  // namespace plait
