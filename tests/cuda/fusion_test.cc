// Tests which kernels a GPU joins, and that joining them keeps the results.
#include <array>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

PlanReport PlanOnGpu(const Graph& graph) {
  return Ok(Explain(graph, {.devices = {"cuda:0"}}, Listings::kAll));
}

void CheckSameBitsUnfused(const Graph& graph) {
  const std::vector<std::string> gpu = SomeGpus();
  const TensorMap feeds = RandomFeeds(graph);
  const TensorMap got = RunOn({.devices = gpu}, graph, feeds);
  CHECK(SameBits(got, RunOn({.devices = gpu, .fuse = false}, graph, feeds)));
}

// Returns a chain that has scalars, broadcasts along either axis, a reshape, casts between floats,
// integers and bool, a value that is read twice, and one that is an output too.
Graph MixedChain(DType dtype, int64_t rows, int64_t columns, int64_t skew) {
  Graph g;
  const Var x = slice(g.Input("x", dtype, {rows, skew + columns}), {.axis = 1, .start = skew});
  const Var shifted = x * g.Input("by row", dtype, {rows, 1}) + g.Input("bias", dtype, {columns});
  g.Output("shifted", shifted);
  const Var flat = reshape(shifted, {rows * columns});
  const Var whole = cast(flat * constant(g, 40.0, dtype), DType::kI32);
  const Var clamped = cast(cast(whole * whole, DType::kU8), dtype);
  g.Output("y",
           where(less(flat, constant(g, 0.5, dtype)), clamped, constant(g, 3.0, dtype) - flat));
  return g;
}

TEST_CASE("a chain of elementwise operators is one launch, with the bits of its steps", "[gpu]") {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [rows, columns, skew] :
         {std::array<int64_t, 3>{37, 48, 0}, {37, 48, 1}, {3, 1001, 0}, {1, 1, 0}}) {
      INFO(Name(dtype) << ", " << rows << " by " << columns << " from " << skew);
      const Graph graph = MixedChain(dtype, rows, columns, skew);
      CHECK(PlanOnGpu(graph).kernels == 1);
      CheckSameBitsUnfused(graph);
      const TensorMap feeds = RandomFeeds(graph);
      CheckLikeCpu(RunOn({.devices = SomeGpus()}, graph, feeds), graph, feeds, 0);
    }
  }
}

TEST_CASE("a chain with more steps or operands than a launch has room for takes several", "[gpu]") {
  for (const DType dtype : {DType::kBF16, DType::kI64}) {
    Graph graph;
    Var y = graph.Input("x", dtype, {700});
    for (int i = 0; i < 30; ++i) y = y + graph.Input("x" + std::to_string(i), dtype, {700});
    for (int i = 0; i < 40; ++i) y = maximum(-y, y - y * y);
    graph.Output("y", y);
    CHECK(PlanOnGpu(graph).kernels < (30 + 4 * 40) / 10);
    CheckSameBitsUnfused(graph);
  }
}

TEST_CASE("a value that is read in another order, or in between, is still written", "[gpu]") {
  Graph graph;
  const Var y = exp(graph.Input("x", DType::kF32, {9, 9}));
  graph.Output("turned", y + transpose(y, {1, 0}));
  const Var z = sin(graph.Input("w", DType::kF32, {9, 9}));
  graph.Output("between", z * sum(z, {.axes = {1}}));
  graph.Output("part", cos(slice(tanh(z), {.stop = 4})));
  CheckSameBitsUnfused(graph);
}

TEST_CASE("a product adds its bias and a residual as it writes its result", "[gpu]") {
  for (const DType dtype : kFloatTypes) {
    for (const bool residual_first : {false, true}) {
      Graph g;
      const Var x = g.Input("x", dtype, {3, 5, 24});
      const Var product = matmul(x, g.Input("w", dtype, {24, 24}));
      const Var bias = g.Input("bias", dtype, {24});
      g.Output("y", residual_first ? x + product + bias : bias + product + x);
      CHECK(PlanOnGpu(g).kernels == 1);
      const TensorMap feeds = RandomFeeds(g);
      CheckLikeCpu(RunOn({.devices = SomeGpus()}, g, feeds), g, feeds);
    }
  }
}

TEST_CASE("a half product takes in the casts around an f32 sum with its bias", "[gpu]") {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const bool narrows : {false, true}) {
      Graph g;
      const Var x = g.Input("x", dtype, {5, 24});
      const Var product = matmul(x, g.Input("w", dtype, {24, 16}), {.dtype = DType::kF32});
      const Var y = product + cast(g.Input("bias", dtype, {16}), DType::kF32);
      g.Output("y", narrows ? cast(y, dtype) : y);
      CHECK(PlanOnGpu(g).kernels == 1);
      const TensorMap feeds = RandomFeeds(g);
      CheckLikeCpu(RunOn({.devices = SomeGpus()}, g, feeds), g, feeds);
    }
  }
}

TEST_CASE("a product keeps apart what it cannot add", "[gpu]") {
  Graph g;
  const auto product = [&] {
    return matmul(g.Input("x" + std::to_string(g.inputs().size()), DType::kF32, {2, 8, 8}),
                  g.Input("w" + std::to_string(g.inputs().size()), DType::kF32, {8, 8}));
  };
  const Var bias = g.Input("bias", DType::kF32, {9});
  const Var row = slice(bias, {.stop = 8});
  const Var twice = product();
  const Var shared = product();
  g.Output("by column", product() + reshape(row, {8, 1}));
  g.Output("misaligned", product() + slice(bias, {.start = 1}));
  g.Output("two biases", product() + row + row);
  g.Output("turned", transpose(product(), {0, 2, 1}) + row);
  g.Output("itself", twice + twice);
  g.Output("shared", shared);
  g.Output("shared, with a bias", shared + row);
  const TensorMap feeds = RandomFeeds(g);
  CheckLikeCpu(RunOn({.devices = SomeGpus()}, g, feeds), g, feeds);
}

TEST_CASE("a norm adds up its input, and saves the sum if others read it", "[gpu]") {
  const std::vector<std::string> gpu = SomeGpus();
  for (const DType dtype : kFloatTypes) {
    // The last length does not fit in registers.
    for (const int64_t length : {33, 1032, 60008}) {
      for (const bool keeps_sum : {false, true}) {
        Graph g;
        const auto rows = [&](const char* name) { return g.Input(name, dtype, {3, length}); };
        const Var gamma = g.Input("gamma", dtype, {length});
        const Var two = rows("a") + rows("b");
        const Var three = rows("c") + g.Input("bias", dtype, {length}) + rows("d");
        g.Output("rms", rms_norm(two, gamma));
        g.Output("layer", layer_norm(three, gamma, g.Input("beta", DType::kF32, {length})));
        if (keeps_sum) g.Output("three", three);
        CHECK(PlanOnGpu(g).kernels == 2);
        const TensorMap feeds = RandomFeeds(g);
        const TensorMap got = RunOn({.devices = gpu}, g, feeds);
        CheckLikeCpu(got, g, feeds);
        if (keeps_sum) CHECK(SameBits(got.at("three"), RunOn({}, g, feeds).at("three")));
      }
    }
  }
}

TEST_CASE("a product for each head writes the heads side by side", "[gpu]") {
  for (const DType dtype : kFloatTypes) {
    Graph g;
    const Var values = transpose(g.Input("values", dtype, {3, 70, 4, 18}), {0, 2, 1, 3});
    const Var mixed = matmul(g.Input("weights", dtype, {3, 4, 67, 70}), values);
    g.Output("y", reshape(transpose(mixed, {0, 2, 1, 3}), {3, 67, 72}));
    const PlanReport plan = PlanOnGpu(g);
    CHECK(plan.kernels + plan.copies == 1);
    const TensorMap feeds = RandomFeeds(g);
    CheckLikeCpu(RunOn({.devices = SomeGpus()}, g, feeds), g, feeds);
  }
}

}  // namespace
}  // namespace plait::test
