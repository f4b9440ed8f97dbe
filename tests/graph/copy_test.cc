#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

TEST_CASE("a copy is the same graph, and changes independently") {
  for (const char* path : {"examples/contrastive.json", "tests/stored/graph-1.json"}) {
    const Graph graph = Ok(LoadGraph(path));
    const std::string text = Ok(FormatGraph(graph));
    Graph copy = graph.Copy();
    CHECK(Ok(FormatGraph(copy)) == text);
    copy.Output("more", -copy.output_vars()[0]);
    CHECK(Ok(FormatGraph(graph)) == text);
  }
}

TEST_CASE("a copy may be unsharded, in f32, and with a var replaced") {
  Graph graph({{"w", 2}});
  const Var x = graph.Input("x", DType::kF32, {2}, {{"w", Shard{0, 1, {2, 0}}}});
  const Var half = cast(x, DType::kBF16).Named("half");
  graph.Output("y", sum(copy(half, 1), {.dtype = DType::kBF16}));
  const auto squared = [](Graph& /*copy*/, Var original, Var copied) {
    return original.name() == "half" ? copied * copied : copied;
  };
  const Graph plain = graph.Copy({.unsharded = true, .in_f32 = true, .replace = squared});
  CHECK(plain.mesh().empty());
  // bf16 would round 257 to 256.
  CheckClose(RunOnce(plain, {{"x", Array{{2}, {257, 2}}.ToTensor()}}).at("y"), {{}, {66053}});
}

TEST_CASE("a copy without results leaves out the optimisers and what reads them") {
  Graph graph;
  const Var w = graph.Param("w", DType::kF32, {3});
  graph.Output("norm", -sgd(sum(rms_norm(w, w)), {w}, {}));
  const Graph bare = graph.Copy({.results = false});
  const std::vector<NodeDescription> nodes = bare.nodes();
  REQUIRE(nodes.size() == 2);
  CHECK(nodes[0].op == "rms_norm");
  CHECK(nodes[0].inputs[1].name() == "w");
  REQUIRE(nodes[0].outputs.size() == 1);
  CHECK(nodes[1].inputs[0].id() == nodes[0].outputs[0].id());
  CHECK(bare.outputs().empty());
}

}  // namespace
}  // namespace plait::test
