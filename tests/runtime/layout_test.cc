#include "plait/runtime/layout.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/array.h"

namespace plait::test {
namespace {

using internal::Box;
using internal::Layout;

std::vector<int64_t> PositionsOf(const Layout& layout) {
  std::vector<int64_t> positions;
  ForEachIndex(layout.shape, [&](const Index& index) {
    positions.push_back(
        std::inner_product(index.begin(), index.end(), layout.strides.begin(), layout.offset));
  });
  return positions;
}

Layout RandomBoxOf(const Layout& whole, std::mt19937& bits) {
  Box box;
  for (const int64_t size : whole.shape) {
    box.begin.push_back(static_cast<int64_t>(bits() % size));
    box.shape.push_back(1 + static_cast<int64_t>(bits() % (size - box.begin.back())));
  }
  return whole.Slice(box);
}

TEST_CASE("the overlap test is exact for boxes of one tensor") {
  std::mt19937 bits(1);
  const Layout whole = Layout::Dense(DType::kF32, {4, 1, 5, 3});
  for (int trial = 0; trial < 2000; ++trial) {
    const Layout a = RandomBoxOf(whole, bits);
    const Layout b = RandomBoxOf(whole, bits);
    const std::vector<int64_t> in_a = PositionsOf(a);
    REQUIRE(MayOverlap(a, b) == (std::ranges::find_first_of(in_a, PositionsOf(b)) != in_a.end()));
  }
}

TEST_CASE("a reshape is a view exactly where strides can express it") {
  const Layout heads = Layout::Dense(DType::kF32, {2, 6, 4}).Permute(std::array{1, 0, 2});
  const Layout columns = Layout::Dense(DType::kF32, {2, 3, 8}).Slice(2, 1, 4);
  const Layout repeated = Layout::Dense(DType::kF32, {4}).Broadcast({2, 3, 4});
  for (const auto& [layout, shape] :
       {std::pair{heads, Shape{3, 2, 1, 2, 2, 2}}, {columns, {6, 2, 2}}, {repeated, {3, 2, 4}}}) {
    CHECK(PositionsOf(layout.Reshape(shape).value_or(Layout())) == PositionsOf(layout));
  }
  CHECK_FALSE(heads.Reshape({12, 4}).has_value());
  CHECK_FALSE(columns.Reshape({2, 12}).has_value());
  CHECK_FALSE(repeated.Reshape({8, 3}).has_value());
}

}  // namespace
}  // namespace plait::test
