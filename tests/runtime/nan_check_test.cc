#include <cmath>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

TEST_CASE("a run stops at the node that makes a NaN, not at one that is fed it", "[anywhere]") {
  const std::unique_ptr<Observer> check = NewNanCheck();
  const RunOptions watched{.observers = {check.get()}};
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Graph graph({{"dp", 2}});
    const Var x = graph.Input("x", dtype, {2, 2}, {{"dp", Shard{0}}});
    const Var roots = sqrt(transpose(x, {1, 0})).Named("roots");
    graph.Output("total", sum(softmax(roots)));
    const Session session = SessionOf(graph);
    const auto run = [&](std::vector<double> values) {
      return session.Run({{"x", Array{{2, 2}, std::move(values)}.ToTensor()}}, watched);
    };
    CheckError(run({1, 4, 9, -1}).status(), {"roots (sqrt", "comp node 1", "NaN"},
               absl::StatusCode::kAborted);
    CheckClose(Ok(run({1, 1, 1, 1})).at("total"), {{}, {2}});
    CheckClose(Ok(run({1, 4, 9, NAN})).at("total"), {{}, {NAN}});
  }
}

}  // namespace
}  // namespace plait::test
