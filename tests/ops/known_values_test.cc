// Small cases whose answers are known, most of them from faults that other systems shipped.
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

Var Given(Graph& graph, const Array& values, const Placement& placement = {},
          DType dtype = DType::kF32) {
  const std::string name = "p" + std::to_string(graph.params().size());
  return graph.Param(name, dtype, values.shape,
                     {.placement = placement, .value = values.ToTensor(dtype)});
}

Tensor Evaluate(Graph& graph, Var var) {
  const std::string name = "y" + std::to_string(graph.outputs().size());
  graph.Output(name, var);
  return RunOnce(graph).at(name);
}

Placement ByRows() { return {{"w", Shard{0}}}; }

TEST_CASE("the contrastive loss and its gradients do not depend on the split", "[anywhere]") {
  for (const Shape& sizes : {Shape{3}, {2, 1}, {1, 1, 1}, {2, 1, 0}}) {
    Graph graph({{"w", std::ssize(sizes)}});
    const Placement split = {{"w", Shard{.sizes = sizes}}};
    const Var image = Given(graph, {{3, 2}, {1, 0, 0, 1, .6, .8}}, split);
    const Var text = Given(graph, {{3, 2}, {.8, .6, 0, 1, 1, 0}}, split);
    const Var scale = Given(graph, {{}, {2}});
    const Var loss = clip_loss(image, text, scale);
    const std::vector<Var> gradients = grad(loss, {image, scale});
    CheckClose(Evaluate(graph, loss), {{}, {0.988534}});
    CheckClose(Evaluate(graph, clip_loss(image, text, scale, {LossReduction::kNone})),
               {{3}, {1.052614, 0.525648, 1.387339}});
    CheckClose(Evaluate(graph, slice(gradients[0], {.stop = 1})), {{1, 2}, {0.048122, -0.210157}});
    CheckClose(Evaluate(graph, gradients[1]), {{}, {0.026764}});
  }
}

TEST_CASE("the contrastive loss needs memory linear in the batch") {
  Graph graph({{"w", 2}});
  const std::vector<Var> in = {graph.Input("image", DType::kF32, {16384, 256}, ByRows()),
                               graph.Input("text", DType::kF32, {16384, 256}, ByRows()),
                               graph.Input("scale", DType::kF32, {})};
  for (const Var& gradient : grad(clip_loss(in[0], in[1], in[2]), in)) {
    graph.Output("d" + std::to_string(graph.outputs().size()), gradient);
  }
  CHECK(Ok(Explain(graph, {.threads = 2})).workspace_bytes <= 64 << 20);
}

TEST_CASE("cross_entropy leaves out ignored rows, whatever they hold, and refuses bad labels",
          "[anywhere]") {
  for (const int64_t split : {0, 1}) {
    Graph graph({{"w", 3}});
    const Var logits =
        Given(graph, {{3, 2}, {kNaN, 0, 0, std::log(3), -kInf, 5}}, {{"w", Shard{split}}});
    const auto loss = [&](std::vector<double> labels) {
      return cross_entropy(logits, Given(graph, {{3}, std::move(labels)}, {}, DType::kI64));
    };
    CheckClose(Evaluate(graph, loss({-100, 0, 1})), {{}, {std::log(4) / 2}});
    CheckClose(Evaluate(graph, grad(loss({-100, 0, 1}), {logits})[0]),
               {{3, 2}, {0, 0, -0.375, 0.375, 0, 0}});
    CheckClose(Evaluate(graph, loss({-100, -100, -100})), {{}, {0}}, 0);
    graph.Output("bad", loss({-100, 2, 0}));
    CheckError(SessionOf(graph).Run({}).status(), {"bad (cross_entropy", "label 2"});
  }
}

TEST_CASE("cross_entropy does not gather sharded classes") {
  Graph graph({{"w", 2}});
  const Var logits = graph.Input("logits", DType::kBF16, {10, 50000}, {{"w", Shard{1}}});
  graph.Output("gradient",
               grad(cross_entropy(logits, graph.Input("labels", DType::kI64, {10})), {logits})[0]);
  CHECK(Ok(Explain(graph)).moved_bytes == int64_t{2} * 10 * 3 * 4);
}

TEST_CASE("a mean is over the whole count, not of local means", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{3, 4}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}}, ByRows());
  CheckClose(Evaluate(graph, mean(x)), {{}, {5.5}});
  CheckClose(Evaluate(graph, grad(mean(x), {x})[0]), {{3, 4}, std::vector(12, 1.0 / 12)});
}

TEST_CASE("a number is added to a partial sum once", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{10}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}}, ByRows());
  CheckClose(Evaluate(graph, sum(x) + constant(graph, 10)), {{}, {55}});
}

TEST_CASE("every device gets the whole gradient of a norm's weight", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var gamma = Given(graph, {{2}, {1, 1}});
  const Var dgamma = grad(
      sum(rms_norm(Given(graph, {{2, 2}, {3, 4, 1, 7}}, ByRows()), gamma, {.eps = 0})), {gamma})[0];
  for (const int device : {0, 1}) {
    CheckClose(Evaluate(graph, copy(dgamma, device)), {{2}, {1.048528, 2.531371}});
  }
}

TEST_CASE("long sums keep their accuracy along either axis", "[anywhere]") {
  Graph graph;
  const Var tenths =
      graph.Param("tenths", DType::kF32, {1 << 22, 2}, {.value = Array{{}, {0.1}}.ToTensor()});
  CheckClose(Evaluate(graph, sum(tenths)), {{}, {0.2 * (1 << 22)}});
  CheckClose(Evaluate(graph, mean(tenths, {{0}})), {{2}, {0.1, 0.1}}, 1e-7);
}

TEST_CASE("half partials are held in f32, so they may overflow and cancel", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var total = sum(Given(graph, {{4}, {60000, 60000, -60000, -59008}}, ByRows(), DType::kF16));
  CheckClose(Evaluate(graph, total), {{}, {992}}, 0);
  CheckClose(Evaluate(graph, relu(total)), {{}, {992}}, 0);
}

TEST_CASE("a half gradient does not overflow on its way to a value that fits", "[anywhere]") {
  Graph graph;
  const auto half = [&](double value) { return Given(graph, {{}, {value}}, {}, DType::kF16); };
  const Var b = half(0x1p-7);
  const Var x = half(-2);
  CheckClose(Evaluate(graph, grad({half(0x1p-14) / b}, {b}, {half(1024)})[0]), {{}, {-1024}}, 0);
  const double y = -0.9638671875;  // tanh(-2), as the f16 that the gradient reads.
  CheckClose(Evaluate(graph, grad({tanh(x)}, {x}, {half(40000)})[0]), {{}, {40000 * (1 - y * y)}},
             1e-3);
}

TEST_CASE("layer_norm of a constant row is beta", "[anywhere]") {
  ForEachInstructionSet([] {
    Graph graph;
    const Var x =
        Given(graph,
              Array::Tabulate({2, 768}, [](const Index& i) { return i[0] == 0 ? 1234.567 : 0.1; }));
    const Var ones = Given(graph, Random({768}, 0, 1, 1));
    CheckClose(Evaluate(graph, layer_norm(x, ones, ones, {1e-12})), Random({2, 768}, 0, 1, 1), 0);
  });
}

TEST_CASE("the contrastive gradient is exact for huge logits", "[anywhere]") {
  // Each image is nearest to the other pair's text, so every probability is 0 or 1.
  Graph graph({{"w", 2}});
  const Var image = Given(graph, {{2, 2}, {0.3, 1.1, 0.9, 0.2}}, ByRows());
  const Var loss =
      clip_loss(image, Given(graph, {{2, 2}, {1, 0, 0, 1}}, ByRows()), constant(graph, 1234567));
  CheckClose(Evaluate(graph, grad(loss, {image})[0]),
             {{2, 2}, {-617283.5, 617283.5, 617283.5, -617283.5}});
}

TEST_CASE("a partial zero keeps its sign", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var row = gather(Given(graph, {{2}, {-0.0, 1}}, ByRows()), constant(graph, 0, DType::kI64));
  CheckClose(Evaluate(graph, constant(graph, 1) / row), {{}, {-kInf}});
}

TEST_CASE("ties share a gradient", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{4}, {3, 1, 3, 0}}, ByRows());
  CheckClose(Evaluate(graph, grad(max(x), {x})[0]), {{4}, {0.5, 0, 0.5, 0}});
  CheckClose(Evaluate(graph, grad(sum(maximum(x, constant(graph, 1))), {x})[0]),
             {{4}, {1, 0.5, 1, 0}});
  CheckClose(Evaluate(graph, grad(sum(relu(x)), {x})[0]), {{4}, {1, 1, 1, 0}});
}

TEST_CASE("clip gives x the gradient at a bound, and abs has none at 0", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{5}, {-1, 0, 0.5, 1, 2}}, ByRows());
  const Var clipped = clip(x, constant(graph, 0), constant(graph, 1));
  CheckClose(Evaluate(graph, grad(sum(clipped), {x})[0]), {{5}, {0, 1, 1, 1, 0}});
  CheckClose(Evaluate(graph, grad(sum(abs(x)), {x})[0]), {{5}, {-1, 0, 1, 1, 1}});
}

TEST_CASE("a product of halves may stay in f32, and a narrow sum wraps", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{2}, {256, 256}}, ByRows(), DType::kF16);
  CheckClose(Evaluate(graph, matmul(x, x, {.dtype = DType::kF32})), {{}, {131072}});
  const Var wide = Given(graph, {{2}, {300, -1}}, ByRows(), DType::kI64);
  CheckClose(Evaluate(graph, sum(wide, {.axes = std::vector<int64_t>(), .dtype = DType::kU8})),
             {{2}, {44, 255}});
}

TEST_CASE("a softmax of -inf alone is NaN on request", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var x = Given(graph, {{2, 2}, {-kInf, -kInf, 0, -kInf}}, ByRows());
  const Var y = softmax(x, {.empty_is_nan = true});
  CheckClose(Evaluate(graph, where(equal(y, y), y, constant(graph, 7))), {{2, 2}, {7, 7, 1, 0}});
}

TEST_CASE("an optional input is refused until it is required, and then takes effect") {
  Graph graph = Ok(ParseGraph(R"({"plait": 1, "optional_inputs": ["gain"], "outputs": ["y"],
      "params": [{"name": "gain", "dtype": "f32", "shape": [2], "value": 1}],
      "nodes": [{"op": "neg", "in": ["gain"], "out": ["y"]}]})"));
  const TensorMap fed = {{"gain", Array{{2}, {10, 100}}.ToTensor()}};
  CheckClose(RunOnce(graph).at("y"), {{2}, {-1, -1}});
  CHECK(Ok(Compile(graph)).Run(fed).status().message().starts_with("gain (input): it is fed"));
  REQUIRE(graph.RequireInputs({"gain"}).ok());
  CheckClose(RunOnce(graph, fed).at("y"), {{2}, {-10, -100}});
}

TEST_CASE("integers wrap in arithmetic and saturate in casts", "[anywhere]") {
  Graph graph({{"w", 2}});
  const Var bytes = Given(graph, {{2}, {200, 100}}, ByRows(), DType::kU8);
  CheckClose(Evaluate(graph, bytes + bytes), {{2}, {144, 200}}, 0);
  CheckClose(Evaluate(graph, sum(bytes)), {{}, {300}}, 0);
  CheckClose(Evaluate(graph, sum(sum(bytes, {.dtype = DType::kU8}))), {{}, {44}}, 0);
  CheckClose(Evaluate(graph, cast(Given(graph, {{5}, {kNaN, kInf, -3e9, -1.9, 1.9}}), DType::kI32)),
             {{5}, {0, 2147483647, -2147483648.0, -1, 1}}, 0);
}

TEST_CASE("hidden entries give exactly zero, whatever they or their row hold", "[anywhere]") {
  ForEachInstructionSet([] {
    Graph graph;
    const Var x = Given(
        graph, {{5, 3}, {kNaN, 0, 0, 1, kNaN, 2, 1, 2, 3, -kInf, -kInf, -kInf, kInf, 3e38, -3e38}});
    const Var y = softmax(
        x, Given(graph, {{5, 3}, {1, 0, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0, 1, 0, 0}}, {}, DType::kBool));
    const Var dy = Given(graph, {{5, 3}, {kInf, 1, 0, 1, 1, 1, kNaN, 1, 1, 1, 1, 1, 1, 1, 1}});
    CheckClose(Evaluate(graph, y), {{5, 3}, {0, .5, .5, 0, kNaN, kNaN, 0, 0, 0, 0, 0, 0, 0, 1, 0}},
               0);
    CheckClose(Evaluate(graph, grad({y}, {x}, {dy})[0]),
               {{5, 3}, {0, .25, -.25, 0, kNaN, kNaN, 0, 0, 0, 0, 0, 0, 0, 0, 0}}, 0);
  });
}

TEST_CASE("elementwise functions are accurate over the whole range, special values included",
          "[anywhere]") {
  using Function = std::pair<Var (*)(Arg), double (*)(double)>;
  const std::vector<Function> functions = {
      {exp, [](double x) { return std::exp(x); }},
      {log, [](double x) { return std::log(x); }},
      {expm1, [](double x) { return std::expm1(x); }},
      {log1p, [](double x) { return std::log1p(x); }},
      {floor, [](double x) { return std::floor(x); }},
      {round, [](double x) { return std::nearbyint(x); }},
      {sin, [](double x) { return std::sin(x); }},
      {cos, [](double x) { return std::cos(x); }},
      {tanh, [](double x) { return std::tanh(x); }},
      {rsqrt, [](double x) { return 1 / std::sqrt(x); }},
      {sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {relu, [](double x) { return x < 0 ? 0 : x; }},
      {[](Arg x) { return gelu(x); },
       [](double x) { return x / 2 * std::erfc(-x / std::sqrt(2)); }}};
  std::vector<double> points = {kNaN, kInf, -kInf, 0, 88.5, 89, 3e38, 1e-42};
  for (int step = -200; step < 200; ++step) {
    points.insert(points.end(), {std::pow(1.13, step), -std::pow(1.13, step)});
  }
  const Array x = Array::Of(Array{{std::ssize(points)}, points}.ToTensor());

  ForEachInstructionSet([&] {
    for (const auto& [build, exact] : functions) {
      Graph graph;
      const Array got = Array::Of(Evaluate(graph, build(Given(graph, x))));
      for (size_t i = 0; i < points.size(); ++i) {
        const auto want = static_cast<float>(exact(x.values[i]));
        INFO("f(1) = " << exact(1) << ", and f of " << x.values[i] << " is " << got.values[i]
                       << ", not " << want);
        CHECK((got.values[i] == want ||
               std::abs(got.values[i] - want) <= 5e-6 * std::abs(want) + 1e-15 ||
               (std::isnan(want) && std::isnan(got.values[i]))));
      }
    }
  });
}

TEST_CASE("integer division neither rounds nor traps", "[anywhere]") {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  Graph graph;
  const Var a = constant(graph, Ok(Tensor::Of<int64_t>({4}, {kLowest, kLowest + 1, -7, 7})));
  const Var b = constant(graph, Ok(Tensor::Of<int64_t>({4}, {-1, 3, 2, 0})));
  CHECK(Ok(Evaluate(graph, div_trunc(a, b)).Values<int64_t>()) ==
        std::vector<int64_t>{kLowest, -3074457345618258602, -3, 0});
  CHECK(Ok(Evaluate(graph, fmod(a, b)).Values<int64_t>()) == std::vector<int64_t>{0, -1, -1, 7});
}

TEST_CASE("argsort takes NaN for the largest value, and keeps equal ones in order", "[anywhere]") {
  Graph graph;
  const Var x = Given(graph, {{6}, {0, kNaN, -kInf, -0.0, kInf, kNaN}});
  CheckClose(Evaluate(graph, argsort(x)), {{6}, {2, 0, 3, 4, 1, 5}}, 0);
  CheckClose(Evaluate(graph, argsort(x, {.descending = true})), {{6}, {1, 5, 4, 0, 3, 2}}, 0);
}

TEST_CASE("a NaN spreads as in NumPy, and no further", "[anywhere]") {
  ForEachInstructionSet([] {
    Graph graph({{"w", 2}});
    const Var x = Given(graph, {{2, 2}, {1, kNaN, 3, 4}}, ByRows());
    const Var two = constant(graph, 2);
    CheckClose(Evaluate(graph, max(x, {{0}})), {{2}, {3, kNaN}});
    CheckClose(Evaluate(graph, max(x, {{1}})), {{2}, {kNaN, 4}});
    CheckClose(Evaluate(graph, min(x, {{0}})), {{2}, {1, kNaN}});
    Array rows = Array::Tabulate({2, 200}, [](const Index& i) { return i[1] == 70 ? -5.0 : 1.0; });
    rows.values[30] = kNaN;
    CheckClose(Evaluate(graph, min(Given(graph, rows), {{1}})), {{2}, {kNaN, -5}});
    CheckClose(Evaluate(graph, maximum(x, two) + minimum(two, x)), {{2, 2}, {3, kNaN, 5, 6}});
    CheckClose(Evaluate(graph, where(less(x, two), x, two)), {{2, 2}, {1, 2, 2, 2}});
    CheckClose(Evaluate(graph, rms_norm(x, Given(graph, {{2}, {0, 0}}))),
               {{2, 2}, {kNaN, kNaN, 0, 0}});
  });
}

}  // namespace
}  // namespace plait::test
