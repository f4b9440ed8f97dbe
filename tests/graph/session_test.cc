#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

TEST_CASE("a cached plan is not reused for another layout") {
  Graph graph;
  graph.Output("y", softmax(graph.Input("x", DType::kF32, {2, 2, 1, 2}),
                            graph.Input("mask", DType::kBool, {"masks", 1, 1, 2})));
  const Session session = Ok(Compile(graph));
  const auto run = [&](const Array& mask) {
    return Ok(session.Run({{"x", Random({2, 2, 1, 2}, 0, 0, 0).ToTensor()},
                           {"mask", mask.ToTensor(DType::kBool)}}))
        .at("y");
  };
  for (int round = 0; round < 2; ++round) {
    CheckClose(run({{2, 1, 1, 2}, {1, 0, 0, 1}}), {{2, 2, 1, 2}, {0, 1, 0, 1, 1, 0, 1, 0}});
    CheckClose(run({{1, 1, 1, 2}, {1, 0}}), {{2, 2, 1, 2}, {0, 1, 0, 1, 0, 1, 0, 1}});
  }
}

TEST_CASE("an input or one var may be several outputs", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = graph.Input("x", DType::kF32, {2, 2}, {{"w", Shard{1}}});
  graph.Output("x", x);
  graph.Output("again", x);
  graph.Output("a", -x);
  graph.Output("b", -x);
  const TensorMap got = RunOnce(Ok(ParseGraph(Ok(FormatGraph(graph)))),
                                {{"x", Array{{2, 2}, {1, 2, 3, 4}}.ToTensor()}});
  for (const char* name : {"x", "again"}) CheckClose(got.at(name), {{2, 2}, {1, 2, 3, 4}});
  for (const char* name : {"a", "b"}) CheckClose(got.at(name), {{2, 2}, {-1, -2, -3, -4}});
}

TEST_CASE("a stored tensor is converted, and may have its axes split but not changed") {
  const ScratchFolder folder;
  const Array stored = Random({4, 6}, 1);
  Ok(SaveSafetensors(folder / "w.safetensors", {{"layer.w", stored.ToTensor(DType::kF64)}}));
  const auto load = [&](const Shape& shape, const std::string& key) {
    Graph graph;
    graph.SetWeights(folder / "w.safetensors");
    graph.Output("w", graph.Param("w", DType::kF32, shape, {.key = key}));
    return Compile(graph);
  };
  CheckClose(Ok(Ok(load({4, 3, 2}, "layer.w")).Run({})).at("w"), {{4, 3, 2}, stored.values});
  for (const Shape& other : {Shape{6, 4}, {24}, {2, 12}, {4, 7}}) {
    CheckError(load(other, "layer.w").status(), {"w (param)", "[4, 6]"});
  }
  CheckError(load({4, 6}, "layer.v").status(), {"w.safetensors", "layer.v", "layer.w"});
}

TEST_CASE("a run that needs too much memory is refused before it allocates") {
  Graph graph;
  const Var count = arange(graph, "n", DType::kF32);
  graph.Output("y", sum(reshape(count, {-1, 1}) * count));
  CheckError(Compile(graph, {.dims = {{"n", 1 << 23}}}).status(), {"TiB", "memory limit"},
             absl::StatusCode::kResourceExhausted);
  CheckError(Compile(graph, {.max_memory = 1 << 20, .dims = {{"n", 1000}}}).status(), {"1 MiB"},
             absl::StatusCode::kResourceExhausted);
  CheckClose(Ok(Ok(Compile(graph, {.max_memory = 1 << 20, .dims = {{"n", 4}}})).Run({})).at("y"),
             {{}, {36}});
}

TEST_CASE("bad feeds are refused by name", "[anywhere]") {
  Graph graph;
  graph.SetMaxSize("n", 3);
  graph.Output(
      "y", gather(graph.Input("table", DType::kF32, {2}), graph.Input("ids", DType::kI32, {"n"}))
               .Named("rows"));
  const Session session = SessionOf(graph);
  const auto feed = [&](const Array& ids, DType dtype = DType::kI64) {
    return session.Run({{"table", Random({2}, 1).ToTensor()}, {"ids", ids.ToTensor(dtype)}})
        .status();
  };
  CheckError(session.Run({{"table", Tensor()}}).status(), {"ids", "not fed"});
  CheckError(feed({{1, 1}, {0}}), {"ids", "[1, 1]", R"(["n"])"});
  CheckError(feed({{4}, {0, 0, 0, 0}}), {R"(ids (input): axis 0 ("n") is 4)", "at most 3"});
  CheckError(feed({{1}, {0}}, DType::kF32), {"ids", "i32", "f32"});
  CheckError(feed({{1}, {3e9}}), {"ids", "3000000000"});
  CheckError(feed({{1}, {-3}}), {"rows (gather", "-3", "2"});
  CHECK(feed({{1}, {-2}}).ok());
}

TEST_CASE("a mistake in building comes out of Compile, with its line") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {2});
  SECTION("a shape") {
    const std::string line = "session_test.cc:" + std::to_string(__LINE__ + 1);
    graph.Output("y", exp(x + graph.Input("z", DType::kF32, {3})));
    CheckError(Compile(graph).status(), {"add", line, "[2]", "[3]"});
  }
  SECTION("a var of another graph") {
    Graph other;
    graph.Output("y", x * other.Input("z", DType::kF32, {2}));
    CheckError(Compile(graph).status(), {"mul", "another graph"});
  }
  SECTION("a null var") {
    graph.Output("y", exp(concat({}, 0)));
    CheckError(Compile(graph).status(), {"\"y\"", "null"});
  }
  SECTION("a device") {
    graph.Output("y", x);
    CheckError(Compile(graph, {.devices = {"cuda:x"}}).status(), {"cuda:x", "cpu"});
  }
}

}  // namespace
}  // namespace plait::test
