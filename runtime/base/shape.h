// Defines shapes, and boxes within them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plait/runtime/base/status_fwd.h"

namespace plait {

using Shape = std::vector<int64_t>;

int64_t ElementCount(std::span<const int64_t> shape);

// Formats a shape as "[2, 3]".
std::string ToString(std::span<const int64_t> shape);

namespace internal {

inline constexpr int kMaxRank = 8;

// Every block of host memory, and every buffer in it, starts on a cache line.
inline constexpr int64_t kAlignment = 64;
// On a GPU they have the alignment that cuBLASLt requires of its workspace.
inline constexpr int64_t kGpuAlignment = 256;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Returns the size of a container, as the signed type that axes and positions have.
template <class Container>
constexpr int Count(const Container& container) {
  return static_cast<int>(std::size(container));
}

// Refuses negative sizes, too high a rank, and so many elements that offsets could overflow.
absl::Status CheckShape(const Shape& shape);

// Returns `axis` counted from the front. A negative axis counts from the back.
absl::StatusOr<int> ResolveAxis(int64_t axis, int rank);

// Returns the shape that `a` and `b` broadcast to, by NumPy's rules.
absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b);

// A box is the elements of a tensor from index `begin` up to `begin + shape`.
struct Box {
  Shape begin;
  Shape shape;

  static Box Whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  Box Intersect(const Box& other) const;
  // Returns the same elements, counted from the corner of `outer`.
  Box Within(const Box& outer) const;

  auto operator<=>(const Box&) const = default;
};

}  // namespace internal
}  // namespace plait
