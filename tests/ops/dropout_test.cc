// Dropout in runs that update params. The table of operators covers the other runs.
#include <algorithm>
#include <cmath>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/ops/dropout/kernels.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

// The outputs are two dropouts of the same ones, and the gradient of the first one's sum.
Graph TwoDropouts(const Shape& shape, DropoutOptions options, DType dtype = DType::kF32) {
  Graph graph;
  const Var ones = graph.Param("ones", dtype, shape, {.value = Array{{}, {1}}.ToTensor()});
  const Var first = dropout(ones, options);
  graph.Output("first", first);
  graph.Output("second", dropout(ones, options));
  graph.Output("gradient", grad(sum(first), {ones})[0]);
  graph.Update(ones, ones);
  return graph;
}

// Returns the share of the places where both `a` and the later element of `b` are dropped.
double BothDropped(const Tensor& a, const Tensor& b, size_t lag = 0) {
  const std::vector<float> x = Ok(a.Values<float>());
  const std::vector<float> y = Ok(b.Values<float>());
  double both = 0;
  for (size_t i = lag; i < x.size(); ++i) both += x[i - lag] == 0 && y[i] == 0 ? 1 : 0;
  return both / static_cast<double>(x.size() - lag);
}

TEST_CASE("dropout's masks have their rate, and are independent of each other") {
  const Shape shape = {250, 256};
  const Session session = SessionOf(TwoDropouts(shape, {.rate = 0.2}));
  const TensorMap step = Ok(session.Run({}));
  const Tensor& mask = step.at("first");
  CHECK(std::ranges::all_of(Array::Of(mask).values, [](double y) { return y == 0 || y == 1.25; }));
  CHECK(SameBits(step.at("gradient"), mask));

  // The bounds are four standard deviations.
  CHECK(std::abs(BothDropped(mask, mask) - 0.2) < 0.0064);
  const Tensor reseeded = RunOnce(TwoDropouts(shape, {.rate = 0.2, .seed = 1})).at("first");
  for (const Tensor& other : {step.at("second"), Ok(session.Run({})).at("first"), reseeded}) {
    CHECK(std::abs(BothDropped(mask, other) - 0.04) < 0.0031);
  }
  for (const size_t lag : {1, 2, 16, 256}) {
    CHECK(std::abs(BothDropped(mask, mask, lag) - 0.04) < 0.0036);
  }

  CheckClose(RunOnce(TwoDropouts({3}, {.rate = 1})).at("first"), {{3}, {0, 0, 0}}, 0);
  CheckClose(RunOnce(TwoDropouts({3}, {.rate = 0})).at("first"), {{3}, {1, 1, 1}}, 0);
  CheckError(Compile(TwoDropouts({3}, {.rate = 1.5})).status(), {"dropout", "rate cannot be 1.5"});
}

TEST_CASE("each turn of a loop has a mask of its own") {
  Graph graph = Ok(ParseGraph(R"({"plait": 1,
    "params": [{"name": "ones", "dtype": "f32", "shape": [64000], "value": 1}],
    "nodes": [{"op": "carried", "index": "t", "shape": [64000], "out": ["before"]},
              {"op": "dropout", "in": ["before"], "out": ["after"], "rate": 0.5},
              {"op": "loop", "in": ["ones", "after"], "outputs": 1, "count": 3, "index": "t",
               "out": ["y"]},
              {"op": "mean", "in": ["y"], "out": ["loss"]},
              {"op": "sgd", "in": ["loss", "ones"], "out": ["norm"], "lr": 0.1}],
    "outputs": ["y"]})"));
  const Tensor y = RunOnce(graph).at("y");
  CHECK(std::abs(BothDropped(y, y) - 0.875) < 0.0053);
}

TEST_CASE("dropout's mask is the same on every mesh and device, and after a graph file",
          "[anywhere]") {
  const DType dtype = GENERATE(DType::kF32, DType::kBF16);
  const Shape shape = GENERATE(Shape{5, 3, 48}, Shape{7, 37, 3});
  Graph graph = TwoDropouts(shape, {.rate = 0.5}, dtype);
  const TensorMap want = Ok(Ok(Compile(graph)).Run({}));
  const auto check = [&](const TensorMap& got) {
    for (const auto& [name, tensor] : want) CHECK(SameBits(got.at(name), tensor));
  };
  ForEachInstructionSet([&] { check(Ok(Ok(Compile(graph)).Run({}))); });
  check(RunOnce(Ok(ParseGraph(Ok(FormatGraph(graph))))));
  graph.SetMeshAxis("a", 3);
  graph.SetMeshAxis("b", 2);
  for (const auto& [a, b] : {std::pair{0, 1}, {1, 2}, {2, 0}, {2, 2}}) {
    graph.SetPlacement("ones", {{"a", Shard{a}}, {"b", Shard{b}}});
    check(RunOnce(graph));
  }
}

TEST_CASE("dropout's mask does not repeat past 2^32 elements") {
  using internal::DropoutKey;
  constexpr int64_t kFar = int64_t{1} << 32;
  const DropoutKey key(1, 1);
  int equal = 0;
  for (int64_t i = 0; i < 1000; ++i) equal += key.Hash(i) >> 31 == key.Hash(kFar + i) >> 31 ? 1 : 0;
  CHECK(std::abs(equal - 500) < 64);
}

TEST_CASE("a resumed session has the masks of an unbroken one", "[anywhere]") {
  const ScratchFolder folder;
  const Graph graph = TwoDropouts({100}, {.rate = 0.5});
  const Session session = SessionOf(graph);
  Ok(session.Run({}));
  Ok(session.WarmUp());
  Ok(session.Save(folder / "ck.safetensors"));
  const Session resumed = Ok(Compile(graph, {.checkpoint = folder / "ck.safetensors"}));
  CHECK(SameBits(Ok(resumed.Run({})).at("first"), Ok(session.Run({})).at("first")));
}

TEST_CASE("a run without updates plans as if the graph had no dropout") {
  const auto plan = [](bool drops) {
    Graph graph;
    const Var x = graph.Param("x", DType::kF32, {2, 2, 8, 4}, {.value = Array{{}, {1}}.ToTensor()});
    const Var weights = softmax(matmul(x, x, {.transpose_b = true}));
    const Var y = matmul(drops ? dropout(weights, {.rate = 0.1}) : weights, x);
    graph.Output("y", y);
    sgd(sum(y), {x}, {});
    return Ok(SessionOf(graph).WithoutUpdates().Explain({}, Listings::kNodes));
  };
  CHECK(plan(true).nodes.find("= attention(") != std::string::npos);
  CHECK(plan(true).kernels == plan(false).kernels);
}

TEST_CASE("the gradient of an idle dropout's result is not that of its input") {
  Graph graph;
  const Var x = constant(graph, 1);
  const Var y = dropout(x, {.rate = 0.5});
  const std::vector<Var> gradients = grad(x * 2 + y * 3, {x, y});
  graph.Output("dx", gradients[0]);
  graph.Output("dy", gradients[1]);
  const TensorMap got = RunOnce(graph);
  CheckClose(got.at("dx"), {{}, {5}});
  CheckClose(got.at("dy"), {{}, {3}});
}

}  // namespace
}  // namespace plait::test
