// Tests the paths that only CUDA kernels have. The operator table covers the rest.
#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

void CheckOnGpu(const Graph& graph, double tolerance = 3e-6) {
  const TensorMap feeds = RandomFeeds(graph);
  CheckLikeCpu(RunOn({.devices = SomeGpus()}, graph, feeds), graph, feeds, tolerance);
}

void OutputEach(Graph& graph, const std::string& prefix, const std::vector<Var>& vars) {
  for (size_t i = 0; i < vars.size(); ++i) graph.Output(prefix + " " + std::to_string(i), vars[i]);
}

// Runs each row kernel, forward and backward, on rows that start `skew` elements into a longer row.
Graph RowKernels(DType dtype, int64_t rows, int64_t length, int64_t skew = 0) {
  Graph graph;
  const Var x = slice(graph.Input("x", dtype, {rows, skew + length}), {.axis = 1, .start = skew});
  const Var dy = graph.Input("dy", dtype, {rows, length});
  const Var gamma = graph.Input("gamma", DType::kF32, {length});
  const Var beta = graph.Input("beta", DType::kF32, {length});
  const Var mask = graph.Input("mask", DType::kBool, {length});
  const auto both_ways = [&](const std::string& name, Var y, const std::vector<Var>& inputs) {
    graph.Output(name, y);
    OutputEach(graph, name, grad({y}, inputs, {dy}));
  };
  // The results are scaled back to about 1, since a tolerance is never taken relative to less.
  const Var lift = constant(graph, static_cast<double>(std::min<int64_t>(length, 8192)) / 8, dtype);
  both_ways("softmax", softmax(x, mask, {1.5, Causal::kBottomRight}) * lift, {x});
  graph.Output("plain softmax", softmax(x) * lift);
  graph.Output("biased softmax", softmax(x + cast(gamma, dtype)) * lift);
  both_ways("rms_norm", rms_norm(x, gamma), {x, gamma});
  both_ways("layer_norm", layer_norm(x, gamma, beta), {x, gamma, beta});
  const Var loss = cross_entropy(x, graph.Input("labels", DType::kI64, {rows}));
  OutputEach(graph, "cross_entropy", {loss, grad(loss, {x})[0]});
  return graph;
}

TEST_CASE("row kernels take any length and alignment", "[gpu]") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    // The rows fill from part of a warp to a whole block, and then more than its registers hold.
    for (const int64_t length : {8, 24, 33, 136, 1024, 1032, 2051, 8200, 20000, 120008}) {
      for (const int64_t skew : {0, 1}) {
        if (skew != 0 && length != 24 && length != 1032) continue;
        INFO(Name(dtype) << ", " << length << " elements from " << skew);
        CheckOnGpu(RowKernels(dtype, length > 8192 ? 2 : 7, length, skew),
                   dtype == DType::kF32 ? 3e-6 : 2e-3);
      }
    }
  }
}

TEST_CASE("kernels loop when there is more work than blocks", "[gpu]") {
  CheckOnGpu(RowKernels(DType::kF32, 17001, 32));
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {70001, 11});
  OutputEach(graph, "y", {exp(x), sum(x, {{1}}), max(x, {{0}}), mean(x)});
  CheckOnGpu(graph);
}

TEST_CASE("a margin of multiprocessors does not change a norm's results", "[gpu]") {
  const std::vector<std::string> gpu = SomeGpus();
  for (const int64_t length : {24, 1032, 8200}) {
    const Graph graph = RowKernels(DType::kF32, 37, length);
    const TensorMap feeds = RandomFeeds(graph);
    const CudaOptions margin{.forward_sm_margin = 1, .backward_sm_margin = 2};
    CHECK(SameBits(RunOn({.devices = gpu, .cuda = margin}, graph, feeds),
                   RunOn({.devices = gpu}, graph, feeds)));
  }
  CheckError(
      Compile(RowKernels(DType::kF32, 2, 8), {.devices = gpu, .cuda = {.backward_sm_margin = 9999}})
          .status(),
      {"9999", "sm_margin"});
}

void CheckContrastiveLoss(DType dtype, int64_t pairs, int64_t width, bool transposed = false) {
  INFO(Name(dtype) << " " << pairs << " by " << width);
  Graph graph;
  const Var image = graph.Input("image", dtype, {pairs, width});
  const Var text = transposed ? transpose(graph.Input("text", dtype, {width, pairs}), {1, 0})
                              : graph.Input("text", dtype, {pairs, width});
  const Var scale = graph.Input("scale", DType::kF32, {});
  const Var losses = clip_loss(image, text, scale, {LossReduction::kNone});
  graph.Output("losses", losses);
  OutputEach(graph, "gradient",
             grad({losses}, {image, text, scale}, {graph.Input("dy", DType::kF32, {pairs})}));
  CheckOnGpu(graph, 2e-5);
}

TEST_CASE("the contrastive loss is right over several uneven tiles", "[gpu]") {
  CheckContrastiveLoss(DType::kBF16, 4100, 8);
  CheckContrastiveLoss(DType::kF32, 2100, 2);
}

TEST_CASE("the contrastive loss takes features of any width and layout", "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    CheckContrastiveLoss(dtype, 140, 264);
    CheckContrastiveLoss(dtype, 129, 67, /*transposed=*/true);
  }
}

TEST_CASE("the f16 loss keeps gradients whose terms are too small for f16", "[gpu]") {
  Graph graph;
  const Var image = graph.Input("image", DType::kF16, {300, 8});
  const Var text = graph.Input("text", DType::kF16, {300, 8});
  // Each logit's gradient is near 1e-9, as in a batch of 30,000, but their sums are near 1e-4.
  const Var lift = constant(graph, 1024.0, DType::kF16);
  const Var loss = clip_loss(image * lift, text * lift, constant(graph, 0x1p-22));
  for (const Var& gradient : grad(loss * constant(graph, 256.0), {image, text})) {
    graph.Output("d" + std::to_string(graph.outputs().size()),
                 gradient * constant(graph, 16.0, DType::kF16));
  }
  CheckOnGpu(graph);
}

TEST_CASE("a table's gradient is summed in the order of the ids", "[gpu]") {
  const std::vector<std::string> gpu = SomeGpus();
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    // The last case has runs to merge, of which one is short and one has no neighbour.
    for (const auto& [count, width] : {std::pair{1, 3}, {300, 270}, {512, 8}, {4500, 8}}) {
      Graph graph;
      const Var table = graph.Input("table", dtype, {2, 11, width});
      const Var rows = gather(table, graph.Input("ids", DType::kI64, {count}), {1});
      OutputEach(graph, "y",
                 {rows, grad({rows}, {table}, {graph.Input("dy", dtype, {2, count, width})})[0]});
      TensorMap feeds = RandomFeeds(graph);
      feeds["ids"] = Random({count}, 1, -4, 4).ToTensor(DType::kI64);
      CHECK(SameBits(RunOn({.devices = gpu}, graph, feeds), RunOn({}, graph, feeds)));
    }
  }
}

TEST_CASE("copies that transpose or skip keep every bit, at any size and alignment", "[gpu]") {
  const std::vector<std::string> gpu = SomeGpus();
  for (const DType dtype : {DType::kU8, DType::kF16, DType::kF32, DType::kI64}) {
    for (const auto& [rows, columns] : {std::pair{80, 144}, {67, 9}, {3, 200}}) {
      INFO(Name(dtype) << ", " << rows << " by " << columns);
      Graph graph;
      const Var x = graph.Input("x", dtype, {2, rows, 3, columns});
      OutputEach(
          graph, "y",
          {transpose(x, {0, 2, 3, 1}), transpose(x, {3, 2, 1, 0}), transpose(x, {0, 2, 1, 3}),
           transpose(slice(x, {.axis = 3, .start = 1}), {2, 0, 3, 1})});
      const Tensor bytes =
          Random({int64_t{6} * rows * columns * SizeOf(dtype)}, 1, 0, 255).ToTensor(DType::kU8);
      const TensorMap feeds = {
          {"x", Ok(Tensor::Borrow(bytes.data(), dtype, {2, rows, 3, columns}))}};
      CHECK(SameBits(RunOn({.devices = gpu}, graph, feeds), RunOn({}, graph, feeds)));
    }
  }
}

TEST_CASE("reductions take packs along either axis, or single elements", "[gpu]") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kI64, DType::kBool}) {
    for (const Shape& shape : {Shape{3, 1000, 8}, {3, 7, 4104}, {2, 333, 37}, {1, 9000, 16}}) {
      INFO(Name(dtype) << ToString(shape));
      Graph graph;
      const Var x = graph.Input("x", dtype, {shape.begin(), shape.end()});
      const Var skewed = slice(reshape(x, {ElementCount(shape)}), {.start = 1});
      OutputEach(graph, "y",
                 {sum(x, {{1}}), sum(x, {{2}}), max(x, {{1}}), max(x, {{2}}), max(x), max(skewed)});
      CheckOnGpu(graph);
    }
  }
}

TEST_CASE("every cast gives what the CPU's does", "[gpu]") {
  constexpr double kHuge = std::numeric_limits<double>::infinity();
  // The last two round differently to bf16 if they go by way of the nearest f32.
  const Array edges{
      {18},
      {0, -0.0, 0.9, -1.5, 255.5, 256, 2049, 65519, 65520, -0x1p31, 0x1p31, 0x1p63, -kHuge, kHuge,
       std::numeric_limits<double>::quiet_NaN(), 1e-7, 0x1.01p30 + 1, -0x1.03p40 + 1}};
  const std::array types = {DType::kF32, DType::kF16, DType::kBF16, DType::kI64,
                            DType::kI32, DType::kU8,  DType::kBool};
  for (const DType from : types) {
    Graph graph;
    const Var x = graph.Input("x", from, {18});
    for (const DType to : types) graph.Output(std::string(Name(to)), cast(x, to));
    const TensorMap feeds = {{"x", Ok(internal::Cast(edges.ToTensor(DType::kF64), from))}};
    const TensorMap got = RunOn({.devices = SomeGpus()}, graph, feeds);
    for (const auto& [name, want] : RunOn({}, graph, feeds)) {
      INFO(Name(from) << " to " << name);
      if (IsFloat(want.dtype())) CheckClose(got.at(name), Array::Of(want), 0);  // NaNs differ.
      if (!IsFloat(want.dtype())) CHECK(SameBits(got.at(name), want));
    }
  }
}

TEST_CASE("products take batches whose strides do not merge, few or many", "[gpu]") {
  // The small products go to Plait's own kernel, and the others to cuBLASLt.
  for (const auto& [batch, length, width] : {std::tuple{3, 5, 6}, {3, 420, 64}, {12, 210, 64}}) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      Graph graph;
      const auto heads = [&](const char* name) {
        return transpose(graph.Input(name, dtype, {batch, length, 4, width}), {0, 2, 1, 3});
      };
      const Var queries = heads("queries");
      OutputEach(graph, "y",
                 {matmul(queries, heads("keys"), {.transpose_b = true}),
                  matmul(queries, graph.Input("each head", dtype, {4, width, 3}))});
      CheckOnGpu(graph);
    }
  }
}

TEST_CASE("a product may have more matrices than a grid has rows", "[gpu]") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {70001, 2, 2});
  graph.Output("y", matmul(x, x));
  CheckOnGpu(graph);
}

TEST_CASE("products use TF32 only on request", "[gpu]") {
  Graph graph;
  graph.Output("y", matmul(graph.Input("a", DType::kF32, {256, 256}),
                           graph.Input("b", DType::kF32, {256, 256})));
  const TensorMap feeds = RandomFeeds(graph);
  const TensorMap exact = RunOn({.devices = SomeGpus()}, graph, feeds);
  const TensorMap quick = RunOn({.devices = SomeGpus(), .cuda = {.tf32 = true}}, graph, feeds);
  CheckLikeCpu(exact, graph, feeds);
  CheckLikeCpu(quick, graph, feeds, 2e-3);
  CHECK_FALSE(SameBits(exact, quick));
}

}  // namespace
}  // namespace plait::test
