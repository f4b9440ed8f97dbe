#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

std::vector<Placement> AllPlacements() {
  const std::vector<std::variant<Shard, Partial>> ways = {Shard{0}, Shard{1}, Partial{}};
  std::vector<Placement> all = {
      Placement(), Placement::Pinned(0), Placement::Pinned(4), {{"b", Shard{.sizes = {0, 4, 1}}}}};
  for (const std::variant<Shard, Partial>& way : ways) {
    all.insert(all.end(), {Placement{{"a", way}}, Placement{{"b", way}}});
    for (const std::variant<Shard, Partial>& other : ways) {
      all.push_back({{"a", way}, {"b", other}});
    }
  }
  return all;
}

TEST_CASE("a value survives the move between any two placements") {
  const Array x = Random({5, 7}, 1);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const Placement& from : AllPlacements()) {
      for (const Placement& to : AllPlacements()) {
        INFO(ToString(from) << " -> " << ToString(to));
        Graph graph({{"a", 2}, {"b", 3}});
        const Var moved = redistribute(
            redistribute(graph.Input("x", dtype, {5, 7}, {{"a", Shard{1}}}), from), to);
        graph.Output("moved", moved);
        // Every position's copy must be right, not only the one that is fetched.
        graph.Output("seen_last", copy(moved, 5));
        for (const auto& [name, got] : RunOnce(graph, {{"x", x.ToTensor(dtype)}})) {
          CHECK(SameBits(got, x.ToTensor(dtype)));
        }
      }
    }
  }
}

TEST_CASE("collectives move the least that they can") {
  constexpr int64_t kBytes = int64_t{8} * 12 * 4;
  const auto moved = [](bool from_partial, const Placement& to) {
    Graph graph({{"w", 4}});
    const Var terms =
        graph.Input("terms", DType::kF32, {4, 8, 12}, {{"w", Shard{from_partial ? 0 : 1}}});
    graph.Output("y", redistribute(sum(terms, {{0}}), to));
    return Ok(Explain(graph)).moved_bytes;
  };
  CHECK(moved(false, {}) == 3 * kBytes);                     // All-gather.
  CHECK(moved(false, {{"w", Shard{1}}}) == 3 * kBytes / 4);  // All-to-all.
  CHECK(moved(false, {{"w", Partial{}}}) == 0);              // Padding with zeros.
  CHECK(moved(true, {{"w", Shard{0}}}) == 3 * kBytes);       // Reduce-scatter.
  CHECK(moved(true, {}) == 6 * kBytes);                      // All-reduce.
  CHECK(moved(true, Placement::Pinned(2)) == 3 * kBytes);    // Reduce.
}

}  // namespace
}  // namespace plait::test
