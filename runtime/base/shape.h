// Shapes, and boxes within them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plait/runtime/base/status_fwd.h"

namespace plait {

using Shape = std::vector<int64_t>;

int64_t ElementCount(std::span<const int64_t> shape);

// "[2, 3]".
std::string ToString(std::span<const int64_t> shape);

namespace internal {

inline constexpr int kMaxRank = 8;

// Every block of host memory, and every buffer in it, starts on a cache line.
inline constexpr int64_t kAlignment = 64;
// The same on a GPU, where cuBLASLt asks this much of its workspace.
inline constexpr int64_t kGpuAlignment = 256;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// The size of a container, as the signed type that axes and positions have.
template <class Container>
constexpr int Count(const Container& container) {
  return static_cast<int>(std::size(container));
}

// Refuses negative sizes, too high a rank, and so many elements that offsets could overflow.
absl::Status CheckShape(const Shape& shape);

// `axis` counted from the front. A negative one counts from the back.
absl::StatusOr<int> ResolveAxis(int64_t axis, int rank);

// The shape that both broadcast to, by NumPy's rules.
absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b);

// The elements from `begin` up to `begin + shape` of some tensor.
struct Box {
  Shape begin;
  Shape shape;

  static Box Whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  Box Intersect(const Box& other) const;
  // The same elements, counted from the corner of `outer`.
  Box Within(const Box& outer) const;

  auto operator<=>(const Box&) const = default;
};

}  // namespace internal
}  // namespace plait
