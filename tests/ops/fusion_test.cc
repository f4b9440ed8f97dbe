// Fusion, packing and the choice of shards must change no result.
#include <algorithm>
#include <array>
#include <numbers>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/ops/reference.h"
#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

Var Weight(Graph& graph, const Shape& shape) {
  const auto serial = static_cast<unsigned>(graph.params().size());
  return graph.Param("w" + std::to_string(serial), DType::kF32, shape,
                     {.value = Random(shape, serial, -0.3, 0.3).ToTensor()});
}

// A transformer's block as exporters spell it, with the gradient of its input.
Graph SpelledOutBlock(int64_t length, std::vector<MeshAxis> mesh = {}) {
  Graph g(std::move(mesh));
  const Var x = g.Input("x", DType::kF32, {3, length, 72});
  const ReduceOptions last{{-1}, true};
  const Var centred = x - mean(x, last);
  const Var normal =
      centred / sqrt(mean(centred * centred, last) + constant(g, 1e-5)) * Weight(g, {72}) +
      Weight(g, {72});
  const auto heads = [&] {
    const Var all = matmul(normal, Weight(g, {72, 72})) + Weight(g, {72});
    return transpose(reshape(all, {3, length, 4, 18}), {0, 2, 1, 3});
  };
  const Var query = heads();
  const Var key = heads();
  const Var bias = constant(g, Random({3, 1, 1, length}, 9).ToTensor());
  const Var weights = softmax(matmul(query, key, {.transpose_b = true}) / constant(g, 4) + bias);
  const Var mixed = reshape(transpose(matmul(weights, heads()), {0, 2, 1, 3}), {3, length, 72});
  const Var middle = matmul(mixed, Weight(g, {72, 72})) + x;
  const Var inner = matmul(middle, Weight(g, {72, 200})) + Weight(g, {200});
  const Var active =
      inner * (erf(inner / constant(g, std::numbers::sqrt2)) + constant(g, 1)) * constant(g, 0.5);
  const Var y = matmul(active, Weight(g, {72, 200}), {.transpose_b = true}) + middle;
  g.Output("y", y * sigmoid(y));
  g.Output("dx", grad(sum(y), {x})[0]);
  return g;
}

void CheckAgree(const TensorMap& got, const TensorMap& want) {
  for (const auto& [name, tensor] : want) CheckClose(got.at(name), Array::Of(tensor), 1e-5);
}

TEST_CASE("spelled-out operators are fused, and kernels chained") {
  const PlanReport fused = Ok(Explain(SpelledOutBlock(40), {}, Listings::kAll));
  for (const char* op : {"layer_norm(", "attention(", "gelu(", "silu("}) {
    CHECK(fused.nodes.find(op) != std::string::npos);
  }
  CHECK(fused.instructions.find("matmul+add") != std::string::npos);
  const PlanReport plain = Ok(Explain(SpelledOutBlock(40), {.fuse = false}, Listings::kAll));
  CHECK(plain.nodes.find("softmax") == std::string::npos);
  CHECK(plain.instructions.find('+') == std::string::npos);
}

TEST_CASE("the patterns match half types, and then round once", "[anywhere]") {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const auto spelled_out = [](DType type, DType computed) {
      Graph g;
      const auto number = [&](double value) { return constant(g, value, computed); };
      const auto input = [&](const char* name, const std::vector<Dim>& shape) {
        const Var given = g.Input(name, type, shape);
        return type == computed ? given : cast(given, computed);
      };
      const ReduceOptions last{{-1}, true};
      const Var x = input("x", {5, 40});
      const Var row = input("row", {40});
      const Var centred = x - mean(x, last);
      g.Output("layer_norm",
               centred / sqrt(mean(centred * centred, last) + number(0x1p-14)) * row + row);
      g.Output("gelu", x * (erf(x / number(std::numbers::sqrt2)) + number(1)) * number(0.5));
      g.Output("silu", x * sigmoid(x));
      g.Output("biased_softmax", softmax(x * number(3) + row));
      return g;
    };
    const Graph graph = spelled_out(dtype, dtype);
    const TensorMap inputs = {{"x", Random({5, 40}, 1).ToTensor(dtype)},
                              {"row", Random({40}, 2).ToTensor(dtype)}};
    const TensorMap got = RunOnce(graph, inputs);
    const std::string nodes = Ok(Explain(graph, {}, Listings::kAll)).nodes;
    const Session wide = Ok(Compile(spelled_out(dtype, DType::kF32), {.fuse = false}));
    for (const auto& [name, want] : Ok(wide.Run(inputs))) {
      CHECK(nodes.find(name + "(") != std::string::npos);
      CheckClose(got.at(name), Array::Of(want), dtype == DType::kF16 ? 0x1p-11 : 0x1p-8);
    }
  }
}

TEST_CASE("f16 queries and keys stay scaled before their product", "[anywhere]") {
  Graph g;
  const Var factor = constant(g, 0.125, DType::kF16);
  const Var query = g.Input("query", DType::kF16, {1, 1}) * factor;
  g.Output("y", softmax(matmul(query, g.Input("keys", DType::kF16, {1, 2}) * factor)));
  const TensorMap inputs = {{"query", Array{{1, 1}, {512}}.ToTensor(DType::kF16)},
                            {"keys", Array{{1, 2}, {512, 256}}.ToTensor(DType::kF16)}};
  CheckClose(RunOnce(g, inputs).at("y"), {{1, 2}, {1, 0}});
}

TEST_CASE("a tiny factor stays before the product that it keeps finite", "[anywhere]") {
  Graph graph;
  const Var q = constant(graph, Array{{1, 1}, {1e20}}.ToTensor());
  const Var k = constant(graph, Array{{1, 2}, {2e20, 1e20}}.ToTensor());
  graph.Output("p", softmax(matmul(q * 1e-10, k * 1e-10)));
  CheckClose(RunOnce(graph).at("p"), {{1, 2}, {1, 0}});
}

TEST_CASE("a factor may be an integer that f32 cannot hold exactly") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {2});
  const Tensor large = Ok(Tensor::Of<int64_t>({}, {2147483647}));
  graph.Output("large", constant(graph, large));
  graph.Output("y", softmax(x * constant(graph, large, DType::kF32)));
  const Tensor fed = Array{{2}, {0, 0x1p-31}}.ToTensor();
  const TensorMap got = Ok(Ok(Compile(graph)).Run({{"x", fed}}));
  CheckClose(got.at("y"), {{2}, {0.268941, 0.731059}});
  CHECK(SameBits(got.at("large"), large));
}

TEST_CASE(
    "a fused block gives what its decomposition does, at odd sizes and on every instruction set") {
  for (const int64_t length : {1, 17, 131}) {
    INFO("length " << length);
    const Graph graph = SpelledOutBlock(length);
    const TensorMap inputs = {{"x", Random({3, length, 72}, 1).ToTensor()}};
    const TensorMap want = Ok(Ok(Compile(graph, {.threads = 1, .fuse = false})).Run(inputs));
    Hook shaker = Shaker(1);
    ForEachInstructionSet([&] {
      CheckAgree(Ok(Ok(Compile(graph, {.threads = 3})).Run(inputs, {.observers = {&shaker}})),
                 want);
    });
  }
}

TEST_CASE("packed products match the reference at the edges of their tiles") {
  for (const auto& [m, k, n] :
       {std::array<int64_t, 3>{1, 1, 9}, {7, 385, 65}, {13, 800, 17}, {150, 33, 530}}) {
    for (const bool transposed : {false, true}) {
      const Array a = Array::Of(Random({m, k}, 1).ToTensor());
      const Array b = Array::Of(Random(transposed ? Shape{n, k} : Shape{k, n}, 2).ToTensor());
      Graph graph;
      graph.Output("c", matmul(constant(graph, a.ToTensor()),
                               graph.Param("b", DType::kF32, b.shape, {.value = b.ToTensor()}),
                               {.transpose_b = transposed}));
      const Array want = reference::MatMul(a, b, {.transpose_b = transposed});
      ForEachInstructionSet([&] { CheckClose(RunOnce(graph).at("c"), want, 3e-6); });
    }
  }
}

TEST_CASE("chosen shards keep heads whole, and cost two all-reduces each way", "[anywhere]") {
  Graph graph = SpelledOutBlock(5, {{"dp", 2}, {"tp", 2}});
  Ok(AutoShard(graph));
  CHECK(graph.inputs()[0].placement == Placement{{"dp", Shard{0}}});
  const auto query =
      std::ranges::find(graph.params(), std::vector<Dim>{72, 72}, &Declaration::shape);
  CHECK(query->placement == Placement{{"tp", Shard{1, 18}}});
  CHECK(Ok(Explain(graph)).moved_bytes == int64_t{3} * 5 * 72 * 4 * 2 * 4);
  const TensorMap inputs = {{"x", Random({3, 5, 72}, 1).ToTensor()}};
  CheckAgree(RunOnce(graph, inputs), RunOnce(SpelledOutBlock(5), inputs));
}

}  // namespace
}  // namespace plait::test
