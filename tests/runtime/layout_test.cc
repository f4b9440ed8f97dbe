#include "plait/runtime/base/layout.h"

#include <array>
#include <numeric>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/array.h"

namespace plait::test {
namespace {

using internal::Layout;

std::vector<int64_t> PositionsOf(const Layout& layout) {
  std::vector<int64_t> positions;
  ForEachIndex(layout.shape, [&](const Index& index) {
    positions.push_back(
        std::inner_product(index.begin(), index.end(), layout.strides.begin(), layout.offset));
  });
  return positions;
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
