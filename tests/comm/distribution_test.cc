#include "plait/comm/sharding/distribution.h"

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

using internal::Distribution;
using internal::Mesh;

Shape PieceLengths(std::vector<MeshAxis> axes, const Placement& placement, int64_t length) {
  const Mesh mesh = Ok(Mesh::Create(std::move(axes)));
  const Distribution sharding = Ok(Distribution::Resolve(placement, mesh, {length}));
  Shape lengths;
  for (int position = 0; position < mesh.size(); ++position) {
    lengths.push_back(sharding.BoxAt(mesh, position).shape[0]);
  }
  return lengths;
}

TEST_CASE("shards are as even as their unit allows, larger pieces first") {
  CHECK(PieceLengths({{"a", 4}}, {{"a", Shard{0}}}, 5) == Shape{2, 1, 1, 1});
  CHECK(PieceLengths({{"a", 4}}, {{"a", Shard{-1}}}, 2) == Shape{1, 1, 0, 0});
  CHECK(PieceLengths({{"a", 5}}, {{"a", Shard{0, 32}}}, 384) == Shape{96, 96, 64, 64, 64});
  CHECK(PieceLengths({{"a", 3}}, {{"a", Shard{.sizes = {7, 0, 2}}}}, 9) == Shape{7, 0, 2});
}

TEST_CASE("of two mesh axes on one tensor axis, the earlier splits first") {
  CHECK(PieceLengths({{"z", 2}, {"a", 3}}, {{"a", Shard{0}}, {"z", Shard{0}}}, 8) ==
        Shape{2, 1, 1, 2, 1, 1});
  CHECK(PieceLengths({{"z", 2}, {"a", 2}}, {{"a", Shard{0, 4}}, {"z", Shard{0}}}, 12) ==
        Shape{4, 4, 4, 0});
}

TEST_CASE("a distribution describes itself as the placement that made it") {
  const Mesh mesh = Ok(Mesh::Create({{"a", 3}, {"b", 2}}));
  for (const Placement& placement :
       {Placement{{"a", Shard{1, 2}}, {"b", Partial{}}}, Placement{{"a", Shard{0, 1, {0, 4, 1}}}},
        Placement::Pinned(5), Placement()}) {
    CHECK(Ok(Distribution::Resolve(placement, mesh, {5, 8})).Describe(mesh) == placement);
  }
}

}  // namespace
}  // namespace plait::test
